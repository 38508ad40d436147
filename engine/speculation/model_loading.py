"""Loads the draft model that `engine.speculation` names."""

from collections.abc import Callable

from engine.config import EngineConfig
from engine.execution.cuda import Cuda, require_usable_gpu
from engine.execution.runner import Runner
from engine.fallback.choice import open_checkpoint
from engine.machine import usable_memory
from engine.speculation.checks import open_draft_model, require_speculation
from engine.speculation.model import ModelDrafter
from engine.speculation.model_plan import plan_draft_model


def load_draft_model(
    config: EngineConfig, on_phase: Callable[[str], None] | None = None
) -> tuple[ModelDrafter, EngineConfig]:
    """It loads first. The target then loads with the config that this returns, and so gives its
    own cache only the memory that is left."""
    target = open_checkpoint(config)
    require_speculation(config.speculation, target)
    draft = open_draft_model(config.speculation, model_config=config.draft_model_config)
    cuda = None
    total = usable_memory()
    if config.device == "cuda":
        require_usable_gpu(config.rank)
        cuda = Cuda()
        _, total = cuda.memory()
    plan = plan_draft_model(config, target, draft, total)
    return ModelDrafter(Runner(plan.draft, cuda, on_phase)), plan.target
