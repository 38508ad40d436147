"""Notices when a source's files stop being the ones that a run scanned and hashed."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import xxhash

from pipeline.base.errors import JobError
from pipeline.base.fingerprints import Fingerprints, Stamp, hash_file
from pipeline.base.locations import Location
from pipeline.sources.finding import list_data_files
from pipeline.sources.remote_files import RemoteFile
from pipeline.sources.source import Source

log = logging.getLogger(__name__)


class DataWatch:
    def __init__(self, source: Source, output: Location) -> None:
        """Make it before the first row is read, so that the scan and the hash see one content."""
        self._source = source
        self._output = output
        # A remote file needs no watching, since every read of it is conditional.
        self._paths = [path for path in source.files if isinstance(path, Path)]
        self._stamps = {path: _stamp(path) for path in self._paths}
        self._hashes: dict[Path, str] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Raises if a file was written to meanwhile, which also explains any error in reading."""
        try:
            yield
        except (JobError, OSError):
            self._require_same_stamps()
            raise
        self._require_same_stamps()

    def fingerprint(self, fingerprints: Fingerprints, by_content: bool = False) -> str:
        """`by_content` is for a run that began with that rule, though its data is now streamed."""
        source = self._source
        with self.reading():
            hashes = {path: fingerprints.of_file(path) for path in self._paths}
            content = source.commit or fingerprints.of(self._paths)
        remote = [file for file in source.files if isinstance(file, RemoteFile)]
        if by_content and remote:
            content = _hash_remote(remote)
        self._require_no_new_files()
        self._hashes = hashes
        if any(source.partitions):
            return f"{content}+{xxhash.xxh3_64_hexdigest(repr(source.partitions).encode())}"
        return content

    def require_same_content(self) -> None:
        """Trusts no stamp: it reads every file again."""
        self._require_no_new_files()
        for path, digest in self._hashes.items():
            if not path.exists():
                raise self._changed(path, "was removed")
            if hash_file(path) != digest:
                raise self._changed(path, "was written to")

    def _require_same_stamps(self) -> None:
        for path, before in self._stamps.items():
            now = _stamp(path)
            if now == before:
                continue
            if now is None:
                raise self._changed(path, "was removed")
            # A chmod or a backup's hard link moves the ctime too, so by itself it proves nothing.
            only_ctime = before == now._replace(ctime=before.ctime) if before else False
            if not only_ctime or hash_file(path) != self._hashes.get(path):
                raise self._changed(path, "was written to")
            self._stamps[path] = now

    def _require_no_new_files(self) -> None:
        if self._source.pattern is None:
            return
        for path in list_data_files(self._source.pattern):
            if path not in self._stamps and not self._is_output(path):
                raise self._changed(path, "was added")

    def _is_output(self, path: Path) -> bool:
        """A glob such as **/*.parquet also matches what the run itself writes."""
        if not isinstance(self._output, Path):
            return False
        path = path.resolve()
        output = self._output.resolve()
        is_part = path.parent == output and path.match("part-*.parquet")
        return is_part or path.is_relative_to(output / "_run")

    def _changed(self, path: Path, how: str) -> JobError:
        if not self._hashes:
            return JobError(
                f"The data changed while it was being read: {path} {how}. Nothing was computed. "
                "Run the same command once the data is complete."
            )
        return JobError(
            f"The data changed during the run: {path} {how}. Restore it, and the run resumes. For "
            f"the new data, choose another output; reuse=[{self._output}] then copies the results "
            "that still apply."
        )


def _hash_remote(files: list[RemoteFile]) -> str:
    """What `Fingerprints.of` gives for copies of them."""
    log.info("Reading the data once to hash it, since this run began with a hash of its content.")
    return xxhash.xxh3_128_hexdigest(" ".join(file.hash_content() for file in files).encode())


def _stamp(path: Path) -> Stamp | None:
    try:
        return Stamp.of(path)
    except FileNotFoundError:
        return None
