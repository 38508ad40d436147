"""The runs that a folder, a glob or a list names, on a disk or in a bucket."""

import fnmatch
import glob
import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.base.locations import BucketUrl, Location, location
from pipeline.store.contents import Contents, NoRun
from pipeline.store.manifest import MANIFEST
from pipeline.store.opening import open_storage

Folder = str | os.PathLike[str] | BucketUrl
Folders = Folder | Sequence[Folder]


def find_runs(path: Folders) -> list[Contents]:
    if not isinstance(path, str | os.PathLike | BucketUrl):
        return [Contents.at(each) for each in path]
    if is_one_folder(path):
        return [Contents.at(path)]
    pattern = location(path, "A run's folder")
    folders = [folder for folder in _matches(pattern) if _holds_a_run(folder)]
    if not folders:
        raise NoRun(f"{pattern} matches no run.")
    return find_runs(folders)


def is_one_folder(path: Folders) -> bool:
    """A folder's own name may look like a glob."""
    if not isinstance(path, str | os.PathLike | BucketUrl):
        return False
    place = location(path, "A run's folder")
    if not glob.has_magic(str(place)):
        return True
    return os.path.exists(place) if isinstance(place, Path) else _holds_a_run(place)


def _matches(pattern: Location) -> Sequence[Location]:
    if isinstance(pattern, Path):
        return [Path(name) for name in sorted(glob.glob(str(pattern)))]
    # A level at a time, since a listing of every key would go through all parts of all runs.
    found = [BucketUrl(pattern.scheme, pattern.bucket)]
    for level in pattern.key.split("/"):
        found = [folder / name for folder in found for name in _names_like(level, folder)]
    return found


def _names_like(level: str, folder: BucketUrl) -> list[str]:
    if not glob.has_magic(level):
        return [level]
    return fnmatch.filter(open_storage(folder).names(), level)


def _holds_a_run(folder: Location) -> bool:
    return open_storage(folder).exists(MANIFEST)
