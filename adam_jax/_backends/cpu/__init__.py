"""One pass over memory on a CPU, in a kernel that is generated from a leaf's step."""
