"""What `Tuning.speculation` means for a model that has been loaded."""

from engine.caches import KvCache
from engine.config import Limits
from engine.errors import EngineError
from engine.speculation.costs import Costs, MeasuredCosts
from engine.speculation.forced import ForcedDrafter
from engine.speculation.model import ModelDrafter
from engine.speculation.ngrams import NgramDrafter
from engine.speculation.speculator import Speculation
from engine.step import Executor


def choose_speculation(
    setting: str, executor: Executor, draft_model: ModelDrafter | None = None
) -> Speculation | None:
    if setting == "off":
        return None
    ngrams = ForcedDrafter(NgramDrafter())
    if setting == "auto":
        # Where a batch can change a row's bits, drafts would make them depend on the clock.
        is_safe = executor.numerics.reproducible and _can_roll_back(executor.limits)
        return Speculation(ngrams, MeasuredCosts()) if is_safe else None
    if not _can_roll_back(executor.limits):
        raise EngineError(
            f"engine.speculation={setting} needs a model that generates tokens from a paged KV "
            "cache, with no recurrent state. Leave the key out."
        )
    if draft_model:
        return Speculation(ForcedDrafter(draft_model), draft_model.costs)
    return Speculation(ngrams, Costs())


def _can_roll_back(limits: Limits) -> bool:
    """A rejected token's keys and values are simply overwritten. A state cannot be undone."""
    is_paged = [isinstance(group.spec, KvCache) for group in limits.cache_groups]
    return bool(is_paged) and all(is_paged) and not limits.pools
