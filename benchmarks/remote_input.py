"""Counts what is fetched of a Parquet corpus in a bucket: `python -m benchmarks.remote_input`.

It starts the tests' S3 server on loopback. The default corpus takes 2 GB of the temporary folder.
"""

import argparse
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.resume import save_job
from pipeline.config.schema import Config
from pipeline.prepare.forecast.forecast import forecast
from pipeline.prepare.preparation import Preparation
from pipeline.store.disk import Disk
from tests.support.s3 import S3Proxy, s3_server

CELL_BYTES = 1000
GROUP_ROWS = 5000  # of two cells each, so 10 MB
SCHEMA = pa.schema({"prompt": pa.string(), "page": pa.string()})


def upload_corpus(s3: S3Proxy, files: int, groups: int) -> int:
    """Returns its size. Nothing is compressed."""
    chance = np.random.default_rng(0)

    def column() -> pa.Array:
        letters = chance.integers(ord("a"), ord("z"), GROUP_ROWS * CELL_BYTES, np.uint8)
        return pa.array(letters.view(f"S{CELL_BYTES}")).cast(pa.string())

    for number in range(files):
        with (
            s3.storage("corpus").writing(f"{number:05}.parquet") as file,
            pq.ParquetWriter(file, SCHEMA, compression="none") as writer,
        ):
            for _ in range(groups // files):
                writer.write_table(pa.table([column(), column()], SCHEMA))
    return s3.bytes_written


@contextlib.contextmanager
def counted(s3: S3Proxy, label: str, corpus_bytes: int) -> Iterator[None]:
    s3.requests.clear()
    yield
    share = s3.bytes_read / corpus_bytes
    print(f"{label}: {s3.bytes_read / 1e6:,.1f} MB, {share:.2%}, in {len(s3.requests):,} requests")


def read_every_shard(config: Config, output: Path) -> int:
    """As a launcher does, with no worker. Returns by how much the process grew at most."""
    _, manifest, rows = Preparation(config, Disk(output)).build_job("cpu", None)
    process = psutil.Process()
    before = process.memory_info().rss
    growth = 0
    for shard in manifest.shards:
        rows.read(shard)
        growth = max(growth, process.memory_info().rss - before)
    return growth


def measure(s3: S3Proxy, folder: Path, size: int) -> None:
    save_job(folder)
    config = Config(model=str(folder / "model"), data=f"{s3.url}/corpus", device="cpu")
    with counted(s3, "plan limit=1", size):
        list(forecast(dataclasses.replace(config, limit=1)))
    with counted(s3, "plan", size):
        list(forecast(config))
    with counted(s3, "A first launch, before weights load", size):
        Preparation(config, Disk(folder / "run")).build_job("cpu", None)
    with counted(s3, "A launch that joins, reads the last shard and ends", size):
        _, manifest, rows = Preparation(config, Disk(folder / "run")).build_job("cpu", None)
        rows.read(manifest.shards[-1])
        rows.require_same_data()
    with counted(s3, "A whole run with drop_columns=[page]", size):
        read_every_shard(dataclasses.replace(config, drop_columns=("page",)), folder / "narrow")
    with counted(s3, "A whole run", size):
        growth = read_every_shard(config, folder / "whole")
    print(f"During that run, memory grew by at most {growth / 1e6:,.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=200, help="row groups of 10 MB, in all")
    parser.add_argument("--files", type=int, default=1)
    options = parser.parse_args()
    with s3_server() as port, S3Proxy(port) as s3, tempfile.TemporaryDirectory() as folder:
        os.environ.update(s3.environment)
        size = upload_corpus(s3, options.files, options.groups)
        print(f"The corpus has {size / 1e6:,.0f} MB.")
        measure(s3, Path(folder), size)


if __name__ == "__main__":
    main()
