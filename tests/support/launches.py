"""A launch as the store sees it, with no workers and no input."""

import pyarrow as pa

from pipeline.store.cards import OwnCard
from pipeline.store.contents import home_of
from pipeline.store.last_checks import LastChecks
from pipeline.store.manifest import Manifest
from pipeline.store.parts import encode_part
from pipeline.store.peers import Peers
from pipeline.store.picker import Demand, ShardPicker
from pipeline.store.store import Store

SCHEMA = pa.schema({"row_index": pa.int64(), "error_code": pa.string()})


def manifest_of(cuts):
    return Manifest(
        run_id="0123456789abcdef",
        config={},
        settings={},
        fingerprints={},
        commits={},
        files={},
        versions={},
        dtype="float32",
        chat=False,
        input_schema=SCHEMA,
        json_columns=[],
        output_schema=SCHEMA,
        carried={},
        cuts=cuts,
    )


def part_of(manifest, shard, error_code=None):
    """With one record, however many rows the shard has."""
    table = pa.table([[manifest.cuts[shard]], [error_code]], schema=SCHEMA)
    return encode_part(table, manifest.run_id, shard, {}, [], {})


class Launch:
    def __init__(self, storage, manifest=None, workers=1, max_error_rate=0.1):
        manifest = manifest or manifest_of(list(range(41)))
        self.workers = [{}] * workers
        self.store = Store(storage, manifest, lazy=True)
        self.card = OwnCard(storage, home_of(manifest), 60)
        self.peers = Peers(storage, self.card)
        self.picker = ShardPicker(self.store, self.card, self.peers)
        self.beat()
        self.peers.look()
        self.last_checks = LastChecks(self.store, self.card, self.peers, max_error_rate)

    def beat(self, moved=True):
        self.card.beat(moved, self.workers)

    def takes(self, shard):
        self.picker.survey()
        return shard in self.picker.take([shard])

    def demand(self, rows, held_rows=0):
        return Demand(rows, held_rows, sorted(self.store.unfinished.difference(self.held)))

    def lease(self, rows):
        return list(self.picker.lease(self.demand(rows)))

    def commit(self, shard, error_code=None):
        self.store.commit(shard, part_of(self.store.manifest, shard, error_code))
        self.picker.leases.release([shard])

    @property
    def held(self):
        return self.picker.leases.held
