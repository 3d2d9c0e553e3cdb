"""One module for each suite. The parameters of its `main` are its command-line options."""
