"""Finds the results of earlier runs by `request_hash`."""

import io
import logging
import pickle
import sqlite3
from collections.abc import Container, Sequence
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
        for run in self._runs:
            try:
                self._add_run(run)
            except OSError as error:
                if run.storage.remote:  # it may be back soon, and computing would cost far more
                    raise
                log.warning("Warning: not all of %s is reused: %s", run.storage.root, error)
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

    def _add_run(self, run: Contents) -> None:
        count = len(run.parts)
        files = tqdm(run.files(), "Indexing reuse", count, unit=" parts", delay=2, disable=None)
        for shard, data in files:
            try:
                self._add_part(data, run.parts[shard], run.manifest.carried)
            except (OSError, pa.ArrowException) as error:
                part = run.storage.root / part_name(shard)
                log.warning("Warning: %s is not reused, since it cannot be read: %s", part, error)

    def _add_part(self, data: bytes, footer: Footer, inputs: Container[str]) -> None:
        checksums.verify(io.BytesIO(data))
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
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
