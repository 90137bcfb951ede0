"""The tracker's gRPC interface."""
