"""Failures that the user can mend. Their messages say how."""

from collections.abc import Hashable


class EngineError(Exception):
    pass


class RankLost(Exception):
    """Another process of this replica cannot be reached. Its own end says why."""


class CacheTooSmall(EngineError):
    """One sequence alone outgrew the whole cache."""

    def __init__(self, request_id: Hashable, needed: int, capacity: int) -> None:
        super().__init__(
            f"it needs room for {needed:,} tokens or more, but the KV cache holds {capacity:,}. "
            "Raise engine.kv_cache_gib or engine.memory_fraction, or lower max_model_len."
        )
        self.request_id = request_id
