"""Whether a model fits a device, and in which layouts."""

from engine import Checkpoint, usable_memory
from pipeline.commands import GIB, gib
from pipeline.config import Config

STEP_BYTES = 2 * GIB  # a guess, for activations, graphs and CUDA; a worker measures its own


def fit(config: Config, checkpoint: Checkpoint, longest: int) -> tuple[list[str], str | None]:
    """What there is to say, and what is wrong if it does not fit."""
    memory, on_gpu = _device_memory(config)
    wide = config.dtype == "float32"
    if on_gpu:
        sizes, where = (4, 4) if wide else (2, 2), f"each GPU of {gib(memory)}"
        room = (config.engine.memory_fraction or 0.9) * memory - STEP_BYTES
    else:  # weights stay as they are stored, and the cache is float32
        stored = 4 if config.adapter else getattr(checkpoint.config.dtype, "itemsize", 4)
        sizes = (stored if wide or config.dtype == "auto" else 2, 4)
        processes = config.tp * config.pp * (1 if config.dp == "auto" else config.dp)
        room = (config.engine.memory_fraction or 0.6) * memory / processes
        where = f"each of {processes} processes on this host of {gib(memory)}"

    def tokens(tp: int, pp: int) -> int:
        weights, per_token = checkpoint.footprint(tp, pp, *sizes)
        return int(room - weights) // per_token

    weights, held = (
        checkpoint.footprint(config.tp, config.pp, *sizes)[0],
        tokens(config.tp, config.pp),
    )
    lines = [
        f"Memory at tp={config.tp} pp={config.pp}, for {where}: {weights:,} bytes ({gib(weights)}) "
        f"of weights, and a cache of {max(0, held):,} tokens. The longest row needs {longest:,}."
    ]
    if not on_gpu:
        lines.append("To plan for GPUs from here, set plan.memory_gib to the memory of one.")
    if held >= max(1, longest):
        return [*lines, "It fits."], None
    others = on_gpu and checkpoint.name_layouts(lambda tp, pp: tokens(tp, pp) >= max(1, longest))
    return lines, "It does not fit." + (f" These layouts do: {others}." if others else "")


def _device_memory(config: Config) -> tuple[float, bool]:
    import torch

    if config.plan.memory_gib:
        return config.plan.memory_gib * GIB, True
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory, True
    return usable_memory(), False
