"""Where a run or a file is: a path on a disk, or a URL in a bucket."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.base.paths import local_path

# pathlib turns s3://bucket into s3:/bucket, so one slash counts too.
BUCKET_URL = re.compile(r"(s3|gs|az)://?([^/]+)(.*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, order=True)
class BucketUrl:
    """It has the parts of `Path` that need no request."""

    scheme: str
    bucket: str
    key: str = ""  # with no slash at either end

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketUrl":
        key = PurePosixPath("/", self.key, name.lstrip("/"))
        return BucketUrl(self.scheme, self.bucket, str(key).lstrip("/"))

    @property
    def name(self) -> str:
        return PurePosixPath(self.bucket, self.key).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "BucketUrl":
        return BucketUrl(self.scheme, self.bucket, self.key.rpartition("/")[0])


Location = Path | BucketUrl


def location(name: str | os.PathLike[str] | BucketUrl, what: str) -> Location:
    """`what` is the key or argument that gave the name, for the message."""
    if isinstance(name, BucketUrl):
        return name
    match = BUCKET_URL.fullmatch(os.fspath(name))
    if match is None:
        return local_path(name, what)
    scheme, bucket, key = match.groups()
    return BucketUrl(scheme.lower(), bucket) / key
