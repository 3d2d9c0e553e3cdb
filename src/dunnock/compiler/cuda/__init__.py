"""The GPU compiler: from a plan to PTX, in as few dependent kernel launches as possible."""
