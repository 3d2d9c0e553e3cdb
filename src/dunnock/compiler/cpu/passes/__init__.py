"""Passes that pay only on a CPU."""
