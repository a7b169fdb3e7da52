"""Functions that read or move a state, and that help to choose settings."""
