"""Which models can check drafts, and which can make them. It needs no weights and no torch."""

from engine.caches import StateCache
from engine.errors import EngineError
from engine.loading.base_checkpoint import BaseCheckpoint
from engine.loading.checkpoint import Checkpoint
from engine.models.model_config import ModelConfig
from engine.models.sharding import ParallelConfig


def require_speculation(speculation: str, checkpoint: BaseCheckpoint) -> None:
    """`auto` does without drafts where it has to. Any that were asked for by name are refused."""
    if speculation in ("auto", "off"):
        return
    if obstacle := _obstacle(checkpoint):
        raise EngineError(
            f"engine.speculation={speculation} cannot work, since {checkpoint.name} {obstacle}. "
            "Leave the key out."
        )


def open_draft_model(
    name: str, commit: str | None = None, model_config: ModelConfig | None = None
) -> Checkpoint:
    try:
        checkpoint = Checkpoint(name, commit, model_config=model_config)
        if obstacle := _obstacle(checkpoint):
            raise EngineError(f"{name} {obstacle}.")
    except EngineError as error:
        raise EngineError(
            f"engine.speculation={name} is not auto, off, ngram or a draft model that our own "
            f"decoder runs. {error}"
        ) from None
    return checkpoint


def _obstacle(checkpoint: BaseCheckpoint) -> str | None:
    if checkpoint.pooler:
        return "generates no tokens under this task"
    if checkpoint.model_impl == "eager":
        return "runs with engine.model_impl=eager, on a cache of its own"
    if any(isinstance(spec, StateCache) for spec in checkpoint.cache_specs(ParallelConfig())):
        return "has a recurrent state, which cannot take back a wrong draft"
    return None
