"""The loop of `fit`: batches, epochs, early stopping and the history."""
