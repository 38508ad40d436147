"""Plans the size of a step and of the KV cache."""

import psutil
import torch

from engine.config import EngineConfig, Limits
from engine.errors import EngineError
from engine.models.decoder import Decoder

GIB = 1 << 30
# Defaults. A CPU shares its memory with everything else, and gains nothing from a step in flight.
MEMORY_FRACTION = {"cpu": 0.6, "cuda": 0.9}
BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}
SEQUENCES = {"cpu": 256, "cuda": 512}
STEPS_IN_FLIGHT = {"cpu": 1, "cuda": 2}
LOGITS = {"cpu": 1 << 23, "cuda": 1 << 25}  # most that exist at once
IDLE_BYTES = GIB // 4  # host memory is only taken when touched, so unused prefixes do cost


def plan_limits(config: EngineConfig, decoder: Decoder, max_model_len: int) -> Limits:
    tuning, device, block_size = config.tuning, config.device, decoder.kernels.block_size
    tokens = tuning.max_num_batched_tokens or BATCHED_TOKENS[device]
    sequences = tuning.max_num_seqs or SEQUENCES[device]
    size = tuning.kv_cache_gib * GIB if tuning.kv_cache_gib else _room(config, decoder, tokens)
    blocks = min(int(size // decoder.block_bytes), sequences * -(-max_model_len // block_size))
    if blocks < 1:
        raise EngineError(
            f"No room for a KV cache: one block takes {decoder.block_bytes / GIB:.2g} GiB, and "
            f"{max(size, 0) / GIB:.2g} GiB are left beside {decoder.weight_bytes / GIB:.2f} GiB of "
            "weights. Raise engine.memory_fraction or engine.kv_cache_gib, or lower dp."
        )
    return Limits(
        block_size=block_size,
        num_blocks=blocks,
        max_idle_blocks=IDLE_BYTES // decoder.block_bytes if device == "cpu" else blocks,
        max_num_batched_tokens=tokens,
        max_num_seqs=sequences,
        max_model_len=max_model_len,
        vocab_size=decoder.spec.vocab_size,
        steps_in_flight=config.steps_in_flight or STEPS_IN_FLIGHT[device],
        prefix_cache=tuning.prefix_cache,
        block_bytes=decoder.block_bytes,
        weight_bytes=decoder.weight_bytes,
    )


def _room(config: EngineConfig, decoder: Decoder, tokens: int) -> float:
    """Bytes left for the cache, from this engine's own use rather than its neighbours'."""
    fraction = config.tuning.memory_fraction or MEMORY_FRACTION[config.device]
    if config.device == "cpu":
        return psutil.virtual_memory().total * fraction / config.replicas - decoder.weight_bytes
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    spec = decoder.spec
    activations = 4 * tokens * (4 * spec.intermediate_size + 8 * spec.hidden_size)
    scratch = 64 * LOGITS["cuda"]  # the reference sampler's sorts and sums
    return (
        min(total * fraction / config.replicas - decoder.weight_bytes, free) - activations - scratch
    )
