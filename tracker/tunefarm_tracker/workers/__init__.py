"""Work that leaves the event loop, on Ray."""
