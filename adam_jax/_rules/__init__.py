"""The optimizers, with a file for each family."""
