"""Chooses between streaming a URL and downloading it, and keeps a run to the files it pinned."""

import json
import logging
from collections.abc import Mapping, Sequence

import xxhash

from pipeline.base.errors import JobError
from pipeline.base.fingerprints import BY_ETAG, is_by_etag
from pipeline.base.locations import BUCKET_URL
from pipeline.base.redaction import redacted, redacted_url
from pipeline.sources.bucket_files import BucketFile, list_bucket
from pipeline.sources.compression import suffix_of
from pipeline.sources.downloads import has_copy
from pipeline.sources.file_systems import bucket_url, has_package, has_settings, is_web, list_url
from pipeline.sources.finding import SUFFIXES, data_files
from pipeline.sources.remote_files import Listing, Pin, RemoteFile, changed
from pipeline.store.buckets.client import client_for
from pipeline.store.buckets.failures import BucketError

log = logging.getLogger(__name__)


def find_streamed(url: str, commit: str | None, download: bool) -> Listing | None:
    """None if the URL is to be downloaded. `commit` is that of a run that has begun."""
    if commit:
        return _list(url) if is_by_etag(commit) else None
    # A copy may be there for nodes with no network, and all nodes of a run must read alike.
    if download or has_copy(url):
        return None
    if is_web(url):
        return _try_web(url)
    if not BUCKET_URL.fullmatch(url):
        return None
    return _try_bucket(url) if has_package(url) else _list(url)


def _try_web(url: str) -> Listing | None:
    try:
        return _list(url)
    except JobError:  # the download may succeed, and will say why if it does not
        return None


def _try_bucket(url: str) -> Listing | None:
    """A job that has worked through s3fs or its like goes on working."""
    if has_settings(url):
        return None
    try:
        listing = _list(url)
    except JobError as error:
        log.warning("Warning: the data is downloaded through fsspec, and not streamed. %s", error)
        return None
    return listing if listing.files else None


def _list(url: str) -> Listing:
    bucket = bucket_url(url)
    try:
        return list_bucket(bucket) if bucket else _list_web(url)
    except JobError:
        raise
    except BucketError as error:
        raise JobError(str(error)) from None
    except Exception as error:  # fsspec passes on aiohttp's own types
        reason = redacted(str(error)).removesuffix(".") or type(error).__name__
        raise JobError(f"Cannot read data={redacted_url(url)}: {reason}.") from None


def _list_web(url: str) -> Listing:
    from pipeline.sources.web_files import pin_web_files  # a bucket has no need of `requests`

    _, root, found = list_url(url)
    urls = {path: link for path, link in found.items() if suffix_of(path) in SUFFIXES}
    files = pin_web_files(urls)
    if not files:
        raise OSError("the server has no such file with ranges and a strong ETag")
    return Listing(root, files, found.keys() - urls.keys())


def choose_files(url: str, listing: Listing) -> list[RemoteFile]:
    """The data files, for a new run."""
    shown = redacted_url(url)
    files = {file.path: file for file in listing.files}
    if not files and not listing.left_out:
        raise JobError(f"data matches no file: {shown}.")
    if {listing.root / "state.json", listing.root / "dataset_dict.json"} & files.keys():
        raise JobError(f"{shown} is a saved dataset. Copy it to a disk, and give that.")
    names = dict.fromkeys(files, True) | dict.fromkeys(listing.left_out, False)
    return [files[name] for name in data_files(names)]


def choose_parts(listing: Listing, names: Sequence[str]) -> list[RemoteFile]:
    """The parts of a run that is given as data, for a new run."""
    files = {file.path: file for file in listing.files}
    for name in names:
        if listing.root / name not in files:
            raise JobError(f"The data changed while it was being listed: {name} came. Try again.")
    return [files[listing.root / name] for name in names]


def pinned_files(listing: Listing, pins: Mapping[str, Pin]) -> list[RemoteFile]:
    """The files that a run began with, as they were then."""
    listed = {str(file): file for file in listing.files if suffix_of(file) in SUFFIXES}
    files = [_as_pinned(url, pin, listed.get(url)) for url, pin in pins.items()]
    added = ", ".join(url for url in listed if url not in pins)
    if added:
        log.warning("Warning: left out, since they came after the run began: %s", added[:2000])
    return files


def _as_pinned(url: str, pin: Pin, listed: RemoteFile | None) -> RemoteFile:
    if listed and listed.pin.etag == pin.etag:
        listed.pin = pin
        return listed
    bucket = bucket_url(url)
    if not (bucket and pin.version):
        raise changed(url)
    earlier = BucketFile(bucket, pin, client_for(bucket))
    earlier.read_range(0, min(1, pin.size))  # if it has gone, the job stops before weights load
    log.warning("Warning: %s has changed. The run reads the version that it began with.", url)
    return earlier


def fingerprint_of(files: Sequence[RemoteFile], is_run: bool) -> str:
    """The same files give other rows as a run, whose columns may be renamed."""
    identity = json.dumps([is_run, *(file.identity for file in files)])
    return BY_ETAG + xxhash.xxh3_128_hexdigest(identity.encode())
