"""Model and data files. Each model format reads or writes a `Record`."""
