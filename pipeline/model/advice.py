"""What a launch says of settings that are slower than they need be, or that do nothing."""

import logging

from engine import BaseCheckpoint, bfloat16_is_much_faster
from pipeline.config.schema import Config

log = logging.getLogger(__name__)


def advise(config: Config, checkpoint: BaseCheckpoint, device: str, is_new: bool) -> None:
    """A run that has begun keeps its dtype, so only a new one hears of another."""
    if is_new and device == "cpu" and _would_gain_from_bfloat16(config, checkpoint):
        log.info(
            "dtype=bfloat16 would be up to twice as fast on this processor, with slightly "
            "different results."
        )
    speculation = config.engine.speculation
    if speculation not in ("auto", "off") and config.task.name != "generate":
        message = "engine.speculation=%s has no effect, since task=%s generates no tokens."
        log.info(message, speculation, config.task.name)


def _would_gain_from_bfloat16(config: Config, checkpoint: BaseCheckpoint) -> bool:
    if config.dtype != "auto" or config.launcher.name == "ray":  # whose processors are not ours
        return False
    if checkpoint.model_impl == "eager" or config.engine.kernels not in ("auto", "cpu"):
        return False
    return not checkpoint.scheme(config.quantization) and bfloat16_is_much_faster()
