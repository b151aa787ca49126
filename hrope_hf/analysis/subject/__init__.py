"""A checkpoint with its documents and windows, the common settings, and resuming."""
