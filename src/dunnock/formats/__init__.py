"""Files. Each format reads or writes a plain record of a graph and its arrays."""
