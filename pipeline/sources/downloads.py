"""Files that are not streamed. They are downloaded whole, and kept under their content's hash."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.base.drafts import replacing
from pipeline.base.errors import JobError
from pipeline.base.fingerprints import Fingerprints
from pipeline.base.locations import BucketUrl
from pipeline.base.redaction import redacted, redacted_url
from pipeline.base.signed_urls import without_secrets
from pipeline.sources.bucket_files import list_bucket
from pipeline.sources.file_systems import BadProtocol, bucket_url, has_package, list_url
from pipeline.sources.finding import data_files
from pipeline.sources.remote_files import RemoteFile
from pipeline.sources.staging import staging_folder

log = logging.getLogger(__name__)

OFFLINE_HINT = " A node with no network needs `pipeline.plan download=true` first."
LATEST = "latest"  # a file with the fingerprint of the last copy

Downloads = dict[PurePosixPath, Callable[[Path], None]]  # for each remote file, what copies it


def has_copy(url: str) -> bool:
    return (_home(url) / LATEST).exists()


def fetch_files(url: str, pinned: str | None) -> tuple[dict[Path, PurePosixPath], str]:
    """Local copies, each with its remote folder below the URL, and their fingerprint.

    A run that has begun keeps to its `pinned` ones.
    """
    home = _home(url)
    latest = home / LATEST
    if not (pinned and (home / pinned).is_dir()):
        try:
            pinned = _download(url, home)
            latest.write_text(pinned)
        except JobError:
            raise
        except Exception as error:  # each file system's package raises its own types
            missing = isinstance(error, FileNotFoundError) and not error.__cause__
            reason = "there is no such file" if missing else _reason(error)
            shown = redacted_url(url)
            if missing or not latest.exists():
                hint = "" if missing or isinstance(error, BadProtocol) else OFFLINE_HINT
                raise JobError(f"Cannot download data={shown}: {reason}.{hint}") from None
            log.warning("Warning: an earlier copy of %s is used, since: %s", shown, reason)
            pinned = latest.read_text()
    copies = sorted((home / pinned).glob("*/*"))
    listing = home / f"{pinned}.folders"  # a copy from format 1 has none
    folders = json.loads(listing.read_bytes()) if listing.exists() else [""] * len(copies)
    return dict(zip(copies, map(PurePosixPath, folders), strict=True)), pinned


def _home(url: str) -> Path:
    """A fresh signature finds the same copy. An earlier release kept it under the whole URL."""
    earlier = staging_folder(url)
    return earlier if earlier.is_dir() else staging_folder(without_secrets(url))


def _reason(error: Exception) -> str:
    return redacted(str(error.__cause__ or error)).removesuffix(".") or type(error).__name__


def _through_fsspec(url: str) -> tuple[PurePosixPath, Downloads]:
    system, root, found = list_url(url)
    return root, {name: partial(_get, system, path) for name, path in found.items()}


def _get(system: Any, path: str, target: Path) -> None:
    system.get_file(path, str(target))


def _from_bucket(url: BucketUrl) -> tuple[PurePosixPath, Downloads]:
    listing = list_bucket(url)
    if listing.is_run:
        raise JobError(f"{url} is a run, which cannot be staged. Copy it to a disk, and give that.")
    return listing.root, {file.path: partial(_copy, file) for file in listing.files}


def _copy(file: RemoteFile, target: Path) -> None:
    with target.open("wb") as copy:
        shutil.copyfileobj(file.stream(), copy)


def _download(url: str, home: Path) -> str:
    bucket = None if has_package(url) else bucket_url(url)  # a package takes more forms of URL
    root, remote = _from_bucket(bucket) if bucket else _through_fsspec(url)
    if not remote:
        raise FileNotFoundError
    names = data_files(dict.fromkeys(remote, True))
    folders = ["/".join(name.parent.parts[len(root.parts) :]) for name in names]
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        draft = Path(scratch, "draft")
        copies = []
        for number, name in enumerate(names):
            log.info("Downloading %s.", name.name)
            copy = draft / f"{number:06}" / name.name
            copy.parent.mkdir(parents=True)
            remote[name](copy)
            copies.append(copy)
        fingerprint = Fingerprints({}).of(copies)
        with replacing(home / f"{fingerprint}.folders") as listing:
            listing.write_text(json.dumps(folders))
        try:
            draft.rename(home / fingerprint)
        except OSError:  # the same content is there, and a peer may be reading it
            if not (home / fingerprint).is_dir():
                raise
    return fingerprint
