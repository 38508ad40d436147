"""Which files a path, folder or glob stands for."""

import contextlib
import glob
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from pipeline.base.errors import JobError, suggest
from pipeline.sources.compression import suffix_of
from pipeline.sources.records import READERS
from pipeline.sources.remote_files import DataFile, RemoteFile

log = logging.getLogger(__name__)

SUFFIXES = [*READERS, ".parquet"]
POINTERS = {  # how the small file starts that stands in for one that was not fetched
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
POINTER_BYTES = 1024  # at most
Name = TypeVar("Name", bound=PurePath)


def find_files(data: str) -> list[Path]:
    """Every visible data file, in name order."""
    names = _matches(data)
    if not names:
        path = Path(data).expanduser().absolute()
        beside = [entry.name for entry in path.parent.glob("*")]
        raise JobError(f"data matches no file: {path}.{suggest(path.name, beside)}")
    return data_files({name: not name.is_dir() for name in names})


def list_data_files(data: str) -> list[Path]:
    """What `find_files` would give now, with no warning and no error."""
    return [path for path in _matches(data) if suffix_of(path) in SUFFIXES and not path.is_dir()]


def root_of(data: str) -> Path:
    """The path that was given, or the part of a glob before its first wildcard."""
    path = Path(data).expanduser()
    if not path.exists():
        path = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    return path.absolute()


def refuse_pointers(files: Sequence[DataFile]) -> None:
    for path in files:
        if isinstance(path, RemoteFile) and not _may_be_pointer(path):
            continue
        with contextlib.suppress(OSError), path.open("rb") as file:  # its reader names that error
            start = file.read(64)
            for mark, (tool, command) in POINTERS.items():
                if start.startswith(mark):
                    raise JobError(
                        f"{path} is a {tool} pointer, not the data. Fetch that with `{command}`."
                    )


def _may_be_pointer(file: RemoteFile) -> bool:
    """It takes a request to look."""
    return file.pin.size <= POINTER_BYTES and file.pin.rows is None


def _matches(data: str) -> list[Path]:
    pattern = os.path.expanduser(data)
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)
    entered: set[Path] = set()
    found = {file for match in sorted(matches) for file in _below(Path(match).absolute(), entered)}
    return sorted(found, key=str)


def data_files(names: dict[Name, bool]) -> list[Name]:
    """Of those that may be read, the ones in a known format. The others are named."""
    files = [name for name, wanted in names.items() if wanted and suffix_of(name) in SUFFIXES]
    others = ", ".join(name.name for name in sorted(names.keys() - files))
    if not files:
        raise JobError(
            f"Cannot read {others[:500]}. Data files end in {', '.join(SUFFIXES)}; save a "
            "spreadsheet as CSV."
        )
    if others:
        log.warning("Left out, since they are not data files: %s", others[:2000])
    return files


def _below(path: Path, entered: set[Path]) -> Iterator[Path]:
    """Its files, and the folders that are left out of it."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in entered:  # links can make a circle
        entered.add(path.resolve())
        for entry in sorted(path.iterdir()):
            # By Parquet's convention, a leading underscore marks bookkeeping. A run below the
            # data is most likely its own output.
            if entry.is_dir() and (entry.name.startswith("_") or (entry / "_run").is_dir()):
                yield entry
            elif not entry.name.startswith("."):
                yield from _below(entry, entered)
