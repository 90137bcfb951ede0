"""Devices: their sessions, leases and health, and which job each serves next."""
