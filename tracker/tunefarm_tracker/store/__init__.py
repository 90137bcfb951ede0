"""Durable state. `tables` and `queries` hold plain functions of a connection, which `Database` runs."""
