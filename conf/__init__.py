"""Hydra's config folder, and the bundled sample."""
