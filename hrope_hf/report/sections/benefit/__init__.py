"""Held-out loss, recall, boundary probes and the paragraph regression."""
