"""The storage that a location names."""

from pipeline.base.locations import BucketUrl, Location
from pipeline.store.buckets.bucket import Bucket
from pipeline.store.disk import Disk
from pipeline.store.storage import Storage


def open_storage(root: Location) -> Storage:
    """Makes no request, and creates nothing."""
    return Bucket(root) if isinstance(root, BucketUrl) else Disk(root)
