"""Files behind a URL. They are downloaded whole, and kept under the hash of their content."""

import logging
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import fsspec

from pipeline.errors import JobError
from pipeline.fingerprints import Fingerprints
from pipeline.sources.compression import suffix_of
from pipeline.sources.finding import SUFFIXES, data_files
from pipeline.sources.staging import staging_folder

log = logging.getLogger(__name__)

# aiohttp's default ignores proxies, and gives a whole download five minutes.
HTTP = {"trust_env": True, "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=120)}


def fetch_files(url: str, pinned: str | None) -> tuple[list[Path], str]:
    """Local copies and their fingerprint. A run that has begun keeps to its `pinned` ones."""
    home = staging_folder(url)
    latest = home / "latest"
    if not (pinned and (home / pinned).is_dir()):
        try:
            latest.write_text(pinned := _download(url, home))
        except (OSError, aiohttp.ClientError, ValueError, ImportError) as error:
            missing = isinstance(error, FileNotFoundError) and not error.__cause__
            reason = "there is no such file" if missing else str(error.__cause__ or error)
            if missing or not latest.exists():
                raise JobError(
                    f"Cannot download data={url}: {reason or type(error).__name__}. A node with no "
                    "network needs `pipeline.plan download=true` first."
                ) from None
            log.warning("Warning: an earlier copy of %s is used, since: %s", url, reason)
            pinned = latest.read_text()
    return sorted((home / pinned).glob("*/*")), pinned


def _download(url: str, home: Path) -> str:
    web = urlsplit(url).scheme.lower() in ("http", "https")
    system, path = fsspec.url_to_fs(url, **{"client_kwargs": HTTP} if web else {})
    remote = {_name(found, web): found for found in _list(system, path, web)}
    if not remote:
        raise FileNotFoundError
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        draft, copies = Path(scratch, "draft"), []
        for number, name in enumerate(data_files(dict.fromkeys(sorted(remote, key=str), True))):
            log.info("Downloading %s.", name.name)
            copies.append(draft / f"{number:06}" / name.name)
            copies[-1].parent.mkdir(parents=True)
            system.get_file(remote[name], str(copies[-1]))
        fingerprint = Fingerprints({}).of(copies)
        try:
            draft.rename(home / fingerprint)
        except OSError:  # the same content is there, and a peer may be reading it
            if not (home / fingerprint).is_dir():
                raise
    return fingerprint


def _list(system: Any, path: str, web: bool) -> list[str]:
    if "*" in path.partition("?")[0]:
        root, found = path.partition("*")[0].rpartition("/")[0], system.glob(path)
    elif suffix_of(_name(path, web)) in SUFFIXES and not path.endswith("/"):
        return [path]
    else:
        root, found = path, system.find(path)
    depth = len(_name(root, web).parts)
    return [
        name
        for name in found
        if not name.endswith("/")
        and not any(part[0] == "." for part in _name(name, web).parts[depth:])
    ]


def _name(path: str, web: bool) -> PurePosixPath:
    return PurePosixPath(unquote(urlsplit(path).path) if web else path)
