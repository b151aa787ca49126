"""Read attention and hidden states from any model."""
