"""The few operations that a disk and a bucket both have."""

from pipeline.store.disk import Disk

Storage = Disk
