"""Hierarchical rotary position encoding for transformers."""
