"""Lists a URL through fsspec, which reads web folders and has a package for many protocols."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import fsspec

from pipeline.base.locations import BUCKET_URL, BucketUrl, location
from pipeline.sources.compression import suffix_of
from pipeline.sources.finding import SUFFIXES


class BadProtocol(Exception):
    """No network would help."""


class Found(NamedTuple):
    system: Any
    root: PurePosixPath  # the URL's path, or the part of a glob before its first wildcard
    files: dict[PurePosixPath, str]  # in name order, each with what the file system calls it


def is_web(url: str) -> bool:
    return urlsplit(url).scheme.lower() in ("http", "https")


def bucket_url(url: str) -> BucketUrl | None:
    place = location(url, "data") if BUCKET_URL.fullmatch(url) else None
    return place if isinstance(place, BucketUrl) else None


def has_package(url: str) -> bool:
    """Such as s3fs for s3://."""
    try:
        fsspec.get_filesystem_class(urlsplit(url).scheme)
    except (ImportError, ValueError):
        return False
    return True


def has_settings(url: str) -> bool:
    """Whether the user has set fsspec up for this protocol, as with FSSPEC_S3_ENDPOINT_URL."""
    aliases = {"gs": "gcs", "az": "abfs"}
    protocol = urlsplit(url).scheme
    return protocol in fsspec.config.conf or aliases.get(protocol) in fsspec.config.conf


def list_url(url: str) -> Found:
    web = is_web(url)
    system, path = _file_system(url, web)
    files = {_name(found, web): found for found in _list(system, path, web)}
    ordered = {name: files[name] for name in sorted(files, key=str)}
    return Found(system, _name(_root(path), web), ordered)


def _file_system(url: str, web: bool) -> tuple[Any, str]:
    protocol = urlsplit(url).scheme
    if not web and protocol not in fsspec.available_protocols():
        raise BadProtocol(f"Protocol not known: {protocol}")
    try:
        return fsspec.url_to_fs(url, **{"client_kwargs": _web_options()} if web else {})
    except ImportError as error:
        module = getattr(error.__cause__, "name", None) or error.name
        advice = f"`pip install {module.partition('.')[0]}`" if module else str(error)
        raise BadProtocol(f"{protocol}:// needs a package that is missing: {advice}") from None


def _web_options() -> dict[str, Any]:
    """aiohttp's default ignores proxies, and gives a whole download five minutes."""
    import aiohttp  # slow, and a bucket has no need of it

    return {"trust_env": True, "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=120)}


def _is_glob(path: str) -> bool:
    return "*" in path.partition("?")[0]


def _root(path: str) -> str:
    return path.partition("*")[0].rpartition("/")[0] if _is_glob(path) else path


def _list(system: Any, path: str, web: bool) -> list[str]:
    if _is_glob(path):
        found = system.glob(path)
    elif suffix_of(_name(path, web)) in SUFFIXES and not path.endswith("/"):
        return [path]
    else:
        found = system.find(path)
    depth = len(_name(_root(path), web).parts)
    return [
        name
        for name in found
        if not name.endswith("/")
        and not any(part[0] == "." for part in _name(name, web).parts[depth:])
    ]


def _name(path: str, web: bool) -> PurePosixPath:
    return PurePosixPath(unquote(urlsplit(path).path) if web else path)
