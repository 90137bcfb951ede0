"""The client of a farm, whether that is named or embedded."""
