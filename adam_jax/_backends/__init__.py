"""The ways to run a leaf's step over arrays, and the choice between them."""
