"""The `dunnock` command."""
