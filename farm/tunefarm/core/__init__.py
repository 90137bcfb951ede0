"""The vocabulary that every other part shares."""
