"""The CPU templates for matrix products, with float or narrow weights."""
