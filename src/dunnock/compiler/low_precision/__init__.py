"""Passes for products with narrow operands and wide sums."""
