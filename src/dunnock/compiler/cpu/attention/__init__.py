"""The CPU's attention kernel."""
