"""Losses, optimizers, the objective and the trainer."""
