"""Attention as a sum of waves. docs/spectra.md is the guide."""
