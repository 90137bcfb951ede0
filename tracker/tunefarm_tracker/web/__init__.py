"""What the tracker serves over HTTP."""
