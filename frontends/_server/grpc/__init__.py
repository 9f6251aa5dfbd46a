"""This package holds what all gRPC services share. It needs the `grpc` extra."""
