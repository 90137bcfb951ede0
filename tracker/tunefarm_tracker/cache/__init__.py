"""Answers to queries, and explanations of them."""
