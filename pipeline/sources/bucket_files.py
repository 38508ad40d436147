"""The objects that a bucket's URL stands for, by the rules of a local file, folder or glob."""

import glob
import itertools
import re
from collections.abc import Container
from pathlib import PurePosixPath

from fsspec.utils import glob_translate

from pipeline.base.locations import BucketUrl
from pipeline.sources.remote_files import Listing, Pin, RemoteFile
from pipeline.store.buckets.client import BucketClient, ObjectInfo, client_for
from pipeline.store.buckets.failures import ObjectChanged
from pipeline.store.manifest import MANIFEST


class BucketFile(RemoteFile):
    def __init__(self, url: BucketUrl, pin: Pin, client: BucketClient) -> None:
        super().__init__(str(url), PurePosixPath(url.key), pin)
        self._key = url.key
        self._client = client
        self._by_version = False

    @property
    def identity(self) -> str:
        """Without its folder, so that a copy with the same ETag is the same data."""
        return f"{self.name} {self.pin.size} {self.pin.etag}"

    def _fetch(self, start: int, stop: int) -> bytes:
        """By ETag for as long as that works, since reading a version needs a further permission."""
        if self.pin.version is None:
            now = self._client.head(self._key)
            version = now.version if _etag_of(now) == self.pin.etag else None
            self.pin = self.pin._replace(version=version or "")
        info = ObjectInfo(self._key, self.pin.size, self.pin.etag, self.pin.version)
        try:
            return self._client.get_range(info, start, stop, by_version=self._by_version)
        except (ObjectChanged, FileNotFoundError):
            if self._by_version or not self.pin.version:
                raise
        self._by_version = True
        return self._fetch(start, stop)


def list_bucket(url: BucketUrl) -> Listing:
    client = client_for(url)
    if glob.has_magic(url.key):
        listing = _list_glob(client, url)
        if listing.files:  # or else the name may only look like a glob, as in rows[1].csv
            return listing
    root = PurePosixPath(url.key)
    info = _head(client, url.key)
    # Some buckets mark a folder with an empty object.
    objects = {} if info and info.size else _walk(client, url.key)
    if info and not objects:
        return Listing(root, [_file(client, url, info)])
    listing = _visible(client, url, root, objects, dict.fromkeys(objects, root))
    return listing._replace(is_run=root / MANIFEST in objects)


def _head(client: BucketClient, key: str) -> ObjectInfo | None:
    try:
        return client.head(key) if key else None
    except FileNotFoundError:
        return None


def _list_glob(client: BucketClient, url: BucketUrl) -> Listing:
    parts = url.key.split("/")
    plain = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    start = re.split(r"[*?[]", parts[len(plain)])[0]
    objects = _walk(client, "/".join(plain), start)
    # Inside a name ** is *, as on a disk.
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts]
    pattern = re.compile(glob_translate("/".join(parts)))
    matches = {}
    for path in objects:
        for candidate in (path, *path.parents):
            if candidate.parts and pattern.match(str(candidate)):
                matches[path] = candidate
                break
    return _visible(client, url, PurePosixPath(*plain), objects, matches)


def _walk(client: BucketClient, folder: str, prefix: str = "") -> dict[PurePosixPath, ObjectInfo]:
    """Without the empty objects that only mark a folder."""
    objects = {PurePosixPath(info.key): info for info in client.walk(folder, prefix=prefix)}
    folders = {PurePosixPath(folder)} | {parent for path in objects for parent in path.parents}
    return {path: info for path, info in objects.items() if info.size or path not in folders}


def _visible(
    client: BucketClient,
    url: BucketUrl,
    root: PurePosixPath,
    objects: dict[PurePosixPath, ObjectInfo],
    matches: dict[PurePosixPath, PurePosixPath],
) -> Listing:
    """`matches` has, for each object that the URL names, itself or the folder that is named."""
    files = []
    left_out = set()
    for path in sorted(matches, key=str):
        if any(part.startswith(".") for part in path.relative_to(root).parts):
            continue
        folder = _folder_left_out(path, matches[path], objects)
        if folder:
            left_out.add(folder)
        else:
            files.append(_file(client, url, objects[path]))
    return Listing(root, files, left_out)


def _folder_left_out(
    path: PurePosixPath, named: PurePosixPath, objects: Container[PurePosixPath]
) -> PurePosixPath | None:
    """The first below `named` that is bookkeeping or a run."""
    folder = named
    for part in path.relative_to(named).parts[:-1]:
        folder /= part
        if part.startswith("_") or folder / MANIFEST in objects:
            return folder
    return None


def _file(client: BucketClient, url: BucketUrl, info: ObjectInfo) -> BucketFile:
    pin = Pin(info.size, _etag_of(info), info.version)
    return BucketFile(BucketUrl(url.scheme, url.bucket, info.key), pin, client)


def _etag_of(info: ObjectInfo) -> str:
    """Azure lists an ETag without the quotes that it has in a header."""
    if not info.etag:
        raise OSError(f"the server gives no ETag for {info.key}")
    return info.etag if info.etag.endswith('"') else f'"{info.etag}"'
