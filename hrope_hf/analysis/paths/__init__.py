"""The paths that tokens take through the layers. docs/curvature.md and docs/deflection.md are the guides."""
