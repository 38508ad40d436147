"""Finds the results of earlier runs by `request_hash`."""

import logging
import pickle
import sqlite3
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from pipeline.base.errors import JobError
from pipeline.store import checksums
from pipeline.store.contents import Contents
from pipeline.store.parts import Footer, part_name
from pipeline.tasks.columns import RESULTS

log = logging.getLogger(__name__)

OF_THE_ROW = ("prompt_tokens", "truncated_tokens")  # two rows can differ in these and hash alike


class EarlierRuns:
    def __init__(self, folders: Sequence[str]) -> None:
        try:
            self._runs = [Contents.at(folder) for folder in folders]
        except JobError as error:
            raise JobError(f"reuse: {error}") from None
        # A private file on this node, deleted with the process: memory stays flat, and a
        # shuffled input is as quick as one in the old order.
        self._index = sqlite3.connect("")

    def warn_unless_made_with(self, model_impl: str) -> None:
        """The implementation is part of `request_hash`."""
        for run in self._runs:
            if run.manifest.model_impl != model_impl:
                log.warning(
                    "Warning: nothing is reused from %s, since it ran with engine.model_impl=%s "
                    "and this run has %s.",
                    run.storage.root,
                    run.manifest.model_impl,
                    model_impl,
                )

    def index(self) -> None:
        self._index.execute("create table results (hash text primary key, result blob)")
        parts = [(run, footer) for run in self._runs for footer in run.parts.values()]
        for run, footer in tqdm(parts, "Indexing reuse", unit=" parts", delay=2, disable=None):
            path = run.storage.root / part_name(footer.unit)
            try:
                self._add(path, footer, run.manifest.carried)
            except (OSError, pa.ArrowException) as error:
                log.warning("Warning: %s is not reused, since it cannot be read: %s", path, error)
            except sqlite3.Error as error:
                raise JobError(
                    f"Cannot index reuse ({error}). Set TMPDIR to a larger disk."
                ) from None

    def find(self, hashes: list[str]) -> dict[str, dict[str, Any]]:
        """Each result has its columns, and the `numerics` that made it."""
        query = "select hash, result from results where hash = ?"
        rows = (self._index.execute(query, [digest]).fetchone() for digest in hashes)
        return {digest: pickle.loads(result) for digest, result in filter(None, rows)}

    def close(self) -> None:
        self._index.close()

    def _add(self, path: Path, footer: Footer, inputs: Container[str]) -> None:
        with path.open("rb") as raw:
            checksums.verify(raw)
            file = pq.ParquetFile(raw, page_checksum_verification=True)
            names = [n for n in file.schema_arrow.names if n in RESULTS and n not in OF_THE_ROW]
            results = file.read([name for name in names if name not in inputs]).to_pylist()
        for result in results:
            if result.pop("error_code") is None:
                del result["error"]
                # Arrow takes tuples or dicts, not both.
                for top in result.get("top_logprobs") or ():
                    top[:] = [tuple(entry.values()) for entry in top]
                result["numerics"] = [footer.numerics, *footer.other_numerics]
                row = result["request_hash"], pickle.dumps(result)
                self._index.execute("insert or ignore into results values (?, ?)", row)
