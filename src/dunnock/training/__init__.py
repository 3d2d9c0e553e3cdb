"""Fitting a model to a loss: the trainer, its compiled step, and the flat objective."""
