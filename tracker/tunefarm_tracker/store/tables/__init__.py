"""The reads and writes of each table, as plain functions of a connection."""
