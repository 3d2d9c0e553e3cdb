"""Products with narrow operands and wide sums: their passes, their kernels and the instructions."""
