"""The graph: typed nodes, and the tools that walk, rewrite, verify and print them."""
