"""What a checkpoint holds, and how one from another model is told apart."""
