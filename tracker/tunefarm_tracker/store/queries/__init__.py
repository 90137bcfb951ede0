"""Bounded reads across tables, for searches, training, pruning and the web pages."""
