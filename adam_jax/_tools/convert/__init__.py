"""Moving a run to another optimizer's state."""
