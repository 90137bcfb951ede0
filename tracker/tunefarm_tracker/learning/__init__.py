"""The shared cost models: their training, their promotion and the training log."""
