"""Chooses which schedules to measure."""
