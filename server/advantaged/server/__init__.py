"""The gRPC service: handlers, admission, metrics and lifecycle."""
