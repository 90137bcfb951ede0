"""Loading and calling built kernels, for agents and for users."""
