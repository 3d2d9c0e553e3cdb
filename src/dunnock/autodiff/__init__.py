"""Forward and reverse mode. Both add nodes to a graph, so they nest to any order."""
