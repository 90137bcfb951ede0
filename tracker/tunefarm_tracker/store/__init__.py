"""Durable state. The modules for each table hold plain functions of a connection, which `Database` runs."""
