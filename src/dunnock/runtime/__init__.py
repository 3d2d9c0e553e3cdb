"""Running graphs: traced functions, the back ends, and the variables that they update."""
