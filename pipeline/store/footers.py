"""A copy of a finished run's footers, so that opening it takes one read and not one for each part.

An entry counts only while the listing shows its part unchanged. Losing the file costs only time.
"""

import json

import xxhash

from pipeline.store.parts import Footer
from pipeline.store.storage import Version

DIGITS = 32  # of the checksum that comes first


def encode_footers(footers: dict[int, Footer], versions: dict[int, Version]) -> bytes:
    entries = [[*versions[shard], vars(footers[shard])] for shard in footers.keys() & versions]
    body = json.dumps(entries).encode()
    return xxhash.xxh3_128_hexdigest(body).encode() + body


def unchanged_footers(data: bytes | None, versions: dict[int, Version]) -> list[Footer]:
    if not data or data[:DIGITS] != xxhash.xxh3_128_hexdigest(data[DIGITS:]).encode():
        return []
    footers = []
    for size, tag, fields in json.loads(data[DIGITS:]):
        if tag and versions.get(fields["unit"]) == (size, tag):
            footers.append(Footer(**fields))
    return sorted(footers, key=lambda footer: footer.unit)
