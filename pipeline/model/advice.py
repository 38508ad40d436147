"""What a launch says of settings that are slower than they need be, and of what goes unused."""

import logging
from pathlib import Path

from engine import Adapter, BaseCheckpoint, bfloat16_is_much_faster, has_amx
from pipeline.config.schema import Config
from pipeline.model.tokenizer import saved_chat_template

log = logging.getLogger(__name__)


def advise(config: Config, checkpoint: BaseCheckpoint, device: str, is_new: bool) -> None:
    """A run that has begun keeps its dtype, so only a new one hears of another."""
    if is_new and device == "cpu" and _multiplies_plain_weights_here(config, checkpoint):
        _advise_on_arithmetic(config.dtype)
    speculation = config.engine.speculation
    if speculation not in ("auto", "off") and config.task.name != "generate":
        message = "engine.speculation=%s has no effect, since task=%s generates no tokens."
        log.info(message, speculation, config.task.name)


def _advise_on_arithmetic(dtype: str) -> None:
    message = "%s would be %s as fast on this processor, with slightly different results."
    if dtype in ("auto", "bfloat16") and has_amx():
        log.info(message, "dtype=bfloat16 engine.kernels=amx", "about twice")
    elif dtype == "auto" and bfloat16_is_much_faster():
        log.info(message, "dtype=bfloat16", "up to twice")


def _multiplies_plain_weights_here(config: Config, checkpoint: BaseCheckpoint) -> bool:
    if config.launcher.name == "ray":  # whose processors are not ours
        return False
    if checkpoint.model_impl == "eager" or config.engine.kernels not in ("auto", "cpu"):
        return False
    return not checkpoint.scheme(config.quantization)


def warn_of_unused_weights(config: Config, checkpoint: BaseCheckpoint) -> None:
    stored = checkpoint.list_files()
    for single in ("model.safetensors", "pytorch_model.bin"):
        if {single, f"{single}.index.json"} <= stored:
            log.warning(
                "Warning: %s was saved both as %s and in shards. This run reads %s.",
                config.model,
                single,
                checkpoint.weights_name(),
            )
    if "adapter_config.json" in stored and not config.adapter:
        log.warning(
            "Warning: %s also holds an adapter, which is not applied. Unless it is merged "
            "already, set adapter=%s.",
            config.model,
            config.model,
        )


def warn_of_quantisation(config: Config, checkpoint: BaseCheckpoint) -> None:
    scheme = checkpoint.scheme(config.quantization)
    for note in scheme.notes if scheme else ():
        log.warning("Warning: %s", note)
    if config.quantization and not scheme:
        log.warning(
            "Warning: %s is not quantised, so quantization=%s changes nothing.",
            config.model,
            config.quantization,
        )


def warn_of_adapters_template(adapter: Adapter, tokenizer_folder: Path) -> None:
    template = saved_chat_template(adapter.folder)
    if template and template != saved_chat_template(tokenizer_folder):
        log.warning(
            "Warning: the adapter comes with a chat template that is not the model's, and is "
            "not used. To use it, set tokenizer=%s.",
            adapter.name,
        )
