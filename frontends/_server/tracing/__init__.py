"""Sends requests to an OpenTelemetry collector. Only `startup` may be imported without the SDK."""
