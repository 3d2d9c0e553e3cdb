"""The two networks for a table, and how each is trained. Both take values in their own units."""
