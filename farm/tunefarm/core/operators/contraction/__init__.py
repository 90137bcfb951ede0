"""Matrix products, and any einsum of two operands."""
