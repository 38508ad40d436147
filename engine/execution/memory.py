"""Plans the size of a step and of the KV cache."""

import dataclasses
import logging
from typing import NamedTuple

from engine.caches import KvCache
from engine.config import EngineConfig, Limits
from engine.errors import EngineError
from engine.machine import GIB, gib, usable_memory
from engine.request import MAX_LOGPROBS, Request, SamplingParams
from engine.sizes import cdiv, padded_sizes
from engine.step import BlockCopy, NewBlocks, NewRequest, Score, Step, integers

log = logging.getLogger(__name__)

MARGIN = GIB // 2  # on a GPU: fragmentation, the graphs themselves, kernels loaded late
IDLE_BYTES = GIB // 4  # host memory is only taken when touched, so unused prefixes do cost
SNAPSHOTS = 16  # of states, for which even a single slot has room


class Defaults(NamedTuple):
    memory_fraction: float
    batched_tokens: int
    sequences: int
    steps_in_flight: int
    logits: int  # most that exist at once


# A CPU shares its memory with everything else, and has no idle core to overlap a step with.
DEFAULTS = {
    "cpu": Defaults(0.6, 512, 256, 1, 1 << 23),
    "cuda": Defaults(0.9, 8192, 1024, 2, 1 << 26),
}


def memory_fraction(config: EngineConfig) -> float:
    return config.tuning.memory_fraction or DEFAULTS[config.device].memory_fraction


def batched_tokens(config: EngineConfig) -> int:
    return config.tuning.max_num_batched_tokens or DEFAULTS[config.device].batched_tokens


def sequences(config: EngineConfig) -> int:
    return config.tuning.max_num_seqs or DEFAULTS[config.device].sequences


def logit_rows(config: EngineConfig, vocab_size: int) -> int:
    """The most whose logits exist at once. It is a size at which the head can be tuned."""
    most = max(1, DEFAULTS[config.device].logits // vocab_size)
    return max(size for size in padded_sizes(most) if size <= most)


def reserved_in_words(config: EngineConfig) -> str:
    """A sentence to add to a message about a lack of memory."""
    if not config.reserved_bytes:
        return ""
    return f" The draft model takes {gib(config.reserved_bytes)}; engine.speculation=auto has none."


def host_cache_bytes(config: EngineConfig, weights: int) -> float:
    if config.tuning.kv_cache_gib:
        return config.tuning.kv_cache_gib * GIB
    allowed = usable_memory() * memory_fraction(config) / config.replicas
    return allowed - weights - config.reserved_bytes


def gpu_cache_bytes(
    config: EngineConfig, weights: int, tables: int, peak: int, free: int, total: int
) -> float:
    """From this engine's own use, so that equal GPUs get equal caches. `free` only caps it.

    `tables` is what it holds beside the weights between steps.
    """
    # Twice: the graphs keep a pool of their own, which the largest step bounds.
    working = 2 * peak + MARGIN
    numbers = (
        f"The GPU has {gib(total)}, of which {gib(free)} is free beside {gib(weights)} of weights, "
        f"and steps need {gib(working)}.{reserved_in_words(config)}"
    )
    wanted = config.tuning.kv_cache_gib
    if wanted:
        if wanted * GIB > free - working:
            raise EngineError(f"engine.kv_cache_gib={wanted} does not fit. {numbers}")
        return wanted * GIB
    allowed = total * memory_fraction(config) / config.replicas
    planned = allowed - weights - tables - working - config.reserved_bytes
    size = min(planned, free - working)
    if size <= 0:
        raise EngineError(
            f"No memory is left for a KV cache. {numbers} Raise engine.memory_fraction, lower "
            "engine.max_num_batched_tokens, raise tp or pp, or free the GPU."
        )
    if size < planned:
        log.warning("The KV cache shrinks from %s to %s. %s", gib(planned), gib(size), numbers)
    return size


def count_slabs(size: float, limits: Limits) -> int:
    if limits.slab_bytes and size < limits.slab_bytes:
        raise EngineError(
            f"No room for a KV cache: {max(size, 0):,.0f} bytes are left beside "
            f"{gib(limits.weight_bytes)} of weights, and a block takes {limits.slab_bytes:,}. "
            "Raise engine.memory_fraction or engine.kv_cache_gib, or lower dp."
        )
    usable = 0  # with every slot at the longest length
    for group in limits.cache_groups:
        if isinstance(group.spec, KvCache):
            blocks = limits.max_num_seqs * limits.blocks_per_sequence
        else:
            blocks = 2 * limits.max_num_seqs + SNAPSHOTS
        usable += cdiv(blocks, group.blocks_per_slab)
    if not limits.slab_bytes:  # this stage has no cache
        return usable
    return min(int(size // limits.slab_bytes), usable)


def worst_steps(limits: Limits) -> list[Step]:
    """The most tokens, the most draws, the longest context and the costliest settings, all in
    block 0 of each cache; and then every token scored."""
    step = Step()
    longest = limits.max_model_len - 1
    params = SamplingParams(temperature=1, top_p=0.5, presence_penalty=1, logprobs=MAX_LOGPROBS)
    chunks = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    each, spare = divmod(limits.max_num_batched_tokens, chunks)
    for slot in range(chunks):
        count = min(each + 1 if slot < spare else each, longest)
        # Only the first is long, or the step would take minutes.
        end = longest if slot == 0 else max(count, min(256, longest))
        step.add_chunk(slot, end - count, integers([0]) * count, then_sample=True)
        step.new_requests.append(NewRequest(slot, Request(slot, [0], params), 0, integers([0])))
        for index, group in enumerate(limits.cache_groups):
            blocks = [0] * group.spec.blocks_for(end, limits.block_size)
            step.new_blocks.append(NewBlocks(index, slot, 0, blocks))
            step.copies_after.append(BlockCopy(index, 0, 0))
    scores = [Score(token_index, 0, MAX_LOGPROBS) for token_index in range(len(step.tokens))]
    return [step, dataclasses.replace(step, sampled_chunks=integers(), scores=scores)]
