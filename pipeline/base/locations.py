"""Where a run or a file is: a path on a disk, or a URL in a bucket."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.base.errors import JobError
from pipeline.base.paths import URL, local_path
from pipeline.base.redaction import redacted_url

# pathlib turns s3://bucket into s3:/bucket, so one slash counts too.
BUCKET_URL = re.compile(r"(s3|gs|az)://?([^/]+)(.*)", re.IGNORECASE | re.DOTALL)
BUCKET_NAME = re.compile(r"\$?[\w.-]+", re.ASCII)  # Azure has $web and $root
QUERY = re.compile(r"\?[\w.%-]+=")  # a lone ? is part of a name, or a wildcard
UNSAFE = re.compile(r"[\\\x00-\x1f\x7f]")  # Azure turns a backslash into a slash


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
    text = os.fspath(name)
    if not URL.search(text):
        return local_path(text, what)
    match = BUCKET_URL.fullmatch(text)
    if match is None:
        raise JobError(
            f"{what} cannot be a URL of this kind: {redacted_url(text)}. Give a path, or a URL "
            "such as s3://bucket/name, gs://bucket/name or az://container/name."
        )
    scheme, bucket, key = match.groups()
    # Neither is shown, since it may well be a secret.
    if not BUCKET_NAME.fullmatch(bucket) or QUERY.search(key):
        raise JobError(
            f"{what} must be {scheme}://BUCKET/NAME and no more: no key, password, port or query. "
            "Credentials and the endpoint come from the environment (docs/buckets.md)."
        )
    if ".." in key.split("/") or UNSAFE.search(key):
        raise JobError(
            f"{what} has .., a backslash or a control character in it: {text!r}. Buckets do not "
            "agree on what those mean, so give a name without them."
        )
    return BucketUrl(scheme.lower(), bucket) / key
