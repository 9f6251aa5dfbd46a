"""What all gRPC services share. It needs the `grpc` extra."""
