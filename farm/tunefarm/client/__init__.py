"""Talking to a farm, which may be embedded."""
