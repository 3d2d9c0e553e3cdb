"""Fuzzers for the files that dunnock parses itself. `python -m fuzz` runs them with atheris."""
