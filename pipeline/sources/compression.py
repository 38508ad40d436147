"""Compressed files, known by their last suffix."""

import lzma
import zipfile
import zlib
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from pipeline.sources.remote_files import DataFile, RemoteFile

ARROW_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".lz4": "lz4"}
ARROW_CODECS |= {".zst": "zstd", ".zstd": "zstd"}
SUFFIXES = {*ARROW_CODECS, ".xz", ".zip"}
DAMAGE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def is_compressed(path: PurePath | RemoteFile) -> bool:
    return path.suffix.lower() in SUFFIXES


def suffix_of(path: PurePath | RemoteFile) -> str:
    """The one that names the format, before any that names a compression."""
    name = PurePath(path.name)
    return (name.with_suffix("") if is_compressed(name) else name).suffix.lower()


def open_bytes(path: DataFile) -> Any:
    suffix = path.suffix.lower()
    packed = path.stream() if isinstance(path, RemoteFile) else path
    if suffix == ".xz":
        return lzma.open(packed)
    if suffix != ".zip":
        return pa.input_stream(packed, ARROW_CODECS.get(suffix))
    with zipfile.ZipFile(packed) as archive:  # a member that is open keeps the file open
        names = [name for name in archive.namelist() if _is_visible_file(name)]
        if len(names) != 1:
            raise OSError(f"it holds {len(names)} files, not one. Unpack it, and give the folder.")
        try:
            return archive.open(names[0])
        except RuntimeError:
            raise OSError(
                "it has a password, or a compression that Python lacks. Unpack it first."
            ) from None


def _is_visible_file(member: str) -> bool:
    """An archive also lists its folders, and macOS adds hidden files."""
    return not member.endswith("/") and not PurePath(member).name.startswith(".")
