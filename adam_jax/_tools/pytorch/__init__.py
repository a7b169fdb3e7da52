"""Moving a run from and to PyTorch."""
