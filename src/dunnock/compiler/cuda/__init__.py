"""From a plan to PTX for an NVIDIA GPU, in as short a chain of launches as its work allows."""
