"""A network as a graph with named parts, and the transforms of it: scaling, logits, streaming."""
