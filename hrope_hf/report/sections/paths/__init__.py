"""The sections on paths through the layers."""
