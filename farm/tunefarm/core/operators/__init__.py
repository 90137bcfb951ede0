"""The built-in operators. Each folder holds a family's words, its meaning and its pattern in a model's graph."""
