"""The device agent: it leases trials from a tracker, and verifies and times them in a child process."""
