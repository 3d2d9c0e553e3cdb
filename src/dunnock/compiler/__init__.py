"""From a graph to a plan that suits any processor. `cpu/` and `cuda/` turn a plan into code."""
