"""The paths that tokens take through the layers. docs/curvature.md is the guide."""
