"""Hydra's config folder, and the bundled sample."""

from pathlib import Path

FOLDER = Path(__file__).absolute().parent
SAMPLE = FOLDER / "sample.jsonl"
