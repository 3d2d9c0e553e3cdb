"""The matmul kernel: register tiles, packed panels and cache blocks."""
