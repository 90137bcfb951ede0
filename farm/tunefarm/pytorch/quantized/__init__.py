"""Linear layers with integer weights: their operator and module, quantizing a model, and loading a checkpoint."""
