"""Users' own kernels: their description, its expressions and its legal points."""
