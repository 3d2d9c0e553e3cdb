"""Architectures that people publish, and their files, beside the libraries they would use."""
