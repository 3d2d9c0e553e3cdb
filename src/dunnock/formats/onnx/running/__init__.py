"""How a session imports, compiles and runs a file."""
