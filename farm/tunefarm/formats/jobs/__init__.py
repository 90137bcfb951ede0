"""A user's own kernel, from a job file, a T1 file or a call."""
