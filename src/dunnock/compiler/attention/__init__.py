"""Attention: the pass that fuses work on pairs, the op that it makes, and that op's call."""
