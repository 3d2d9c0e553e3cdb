"""`dn.Model`: a traced network with its weights, and what can be computed from the two."""
