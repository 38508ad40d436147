"""Rows in, Parquet out. `python -m pipeline.run` writes a run and `pipeline.load` reads it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.results import load

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    # On demand, so that commands start quickly and workers bind their cores before Arrow loads.
    if name == "load":
        from pipeline.results import load

        return load
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
