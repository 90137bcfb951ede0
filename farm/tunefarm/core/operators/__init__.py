"""The built-in operators. `catalogue` has each one's words, and names the folder with its meaning and its pattern."""
