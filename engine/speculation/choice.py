"""What `Tuning.speculation` means for a model."""

import logging

from engine.caches import KvCache
from engine.config import EngineConfig, Limits
from engine.speculation.costs import MOST_CREDIT, Costs, MeasuredCosts
from engine.speculation.drafter import Drafter
from engine.speculation.forced import ForcedDrafter
from engine.speculation.ngrams import NgramDrafter
from engine.speculation.speculator import Speculation
from engine.step import Executor

log = logging.getLogger(__name__)


def choose_speculation(
    config: EngineConfig, executor: Executor, draft_model: Drafter | None = None
) -> Speculation | None:
    setting = config.speculation
    if setting == "off":
        return None
    if reason := _obstacle(executor.limits):
        if setting != "auto":
            log.warning("Warning: engine.speculation=%s is not used, since %s.", setting, reason)
        return None
    if draft_model:  # it has prompts to compute before it can save anything
        return Speculation(ForcedDrafter(draft_model), MeasuredCosts(credit=MOST_CREDIT))
    drafter = ForcedDrafter(NgramDrafter())
    if setting == "ngram":
        return Speculation(drafter, Costs())
    # Where a batch can change a row's bits, drafts would make them depend on the clock.
    return Speculation(drafter, MeasuredCosts()) if executor.numerics.reproducible else None


def _obstacle(limits: Limits) -> str | None:
    if limits.pools:
        return "the task generates no tokens"
    if not limits.cache_groups:
        return "the model keeps a cache of its own, which cannot take a token back"
    if not all(isinstance(group.spec, KvCache) for group in limits.cache_groups):
        return "the model has a recurrent state, which cannot take a token back"
    return None
