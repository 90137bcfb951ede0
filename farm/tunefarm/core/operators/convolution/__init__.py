"""Convolutions along one axis or two."""
