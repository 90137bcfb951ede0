"""Reads Dynamo's graph: functionalising it, its sizes and constants, and lowering it for the patterns."""
