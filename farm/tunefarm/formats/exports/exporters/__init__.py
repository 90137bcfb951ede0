"""What an export holds that differs from one backend to another."""
