"""Files that users keep and ship."""
