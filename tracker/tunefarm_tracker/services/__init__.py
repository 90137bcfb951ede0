"""The gRPC services. They check and convert, and leave the decisions to the tracker's components."""
