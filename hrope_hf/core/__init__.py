"""What several parts need: opening checkpoints, safe writes, folder locks, declaring settings."""
