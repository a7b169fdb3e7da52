"""One weight's step, which every back end runs."""
