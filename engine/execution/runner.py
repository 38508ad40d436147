"""The executor for one device."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from engine.config import EngineConfig, Limits
from engine.errors import EngineError
from engine.execution import inputs, memory
from engine.execution.cuda import Cuda
from engine.execution.graphs import Graphs
from engine.execution.sampler import Sampler
from engine.execution.transfer import upload
from engine.kernels import select_kernels
from engine.kernels.interface import Capturable
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.loader import RandomWeights, StoredWeights
from engine.models.rope import rope_angles
from engine.step import Sampled, Step


class Runner:
    def __init__(self, config: EngineConfig, cuda: Cuda | None = None) -> None:
        checkpoint, tuning = Checkpoint(config.model, config.revision), config.tuning
        dtype = checkpoint.resolve_dtype(config.dtype, config.device)
        self.kernels = select_kernels(tuning.kernels, config.device, dtype, tuning.reproducible)
        self.numerics = self.kernels.numerics
        self.graphs: Graphs | None = None
        cuda = cuda or (Cuda() if config.device == "cuda" else None)
        try:
            self._load(config, checkpoint, cuda)
            self._make_cache(config, cuda)
            if cuda and config.graphs and isinstance(self.kernels, Capturable):
                sizes = functools.partial(self.kernels.plan_sizes, heads=self.decoder.heads)
                self.graphs = Graphs(cuda, self.limits, self._forward, sizes, self.kernels.device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise EngineError(
                f"Loading {config.model} in {dtype} and its KV cache failed: {error}"
            ) from None

    def submit(self, step: Step) -> Callable[[], Sampled]:
        for seated in step.seated:
            self.sampler.seat(seated)
        layout = self.seats.update(step)
        columns = inputs.columns_of(step, layout, self.kernels, self.decoder.heads)
        if self.graphs and self.graphs.fits(len(step.tokens)):
            hidden = self.graphs.run(columns)
        else:
            sizes = [len(column) for column in columns]
            packed = upload(inputs.pack(columns, sizes), "int32", self.kernels.device)
            hidden = self._forward(packed, sizes)
        if not step.draws:
            return lambda: Sampled([], [], [])
        draws = inputs.integers(step.draws)
        lengths = layout.starts[draws] + layout.counts[draws]
        return self.sampler.draw(hidden, inputs.integers(step.seats)[draws], lengths)

    def _forward(self, packed: Tensor, sizes: list[int]) -> Tensor:
        """All that a graph captures."""
        return self.decoder.forward(self.seats.batch(packed, sizes), self.caches)

    def _load(self, config: EngineConfig, checkpoint: Checkpoint, cuda: Cuda | None) -> None:
        spec, kernels, tuning = checkpoint.spec, self.kernels, config.tuning
        length, defaults = (
            checkpoint.context_length(config.max_model_len),
            memory.DEFAULTS[config.device],
        )
        if cuda:
            size = spec.weights * kernels.dtype.itemsize
            memory.require_room_for_weights(config, size, *cuda.memory())
        weights = (
            RandomWeights(kernels.device) if config.random_weights else StoredWeights(checkpoint)
        )
        angles = rope_angles(checkpoint.config, spec.head_dim, length)
        self.decoder = decoder = Decoder(spec, weights, angles, kernels)
        weights.warn_of_unread()
        self.limits = Limits(
            block_size=kernels.block_size,
            num_blocks=1,  # until the cache is sized
            max_idle_blocks=memory.IDLE_BYTES // decoder.block_bytes,
            max_num_batched_tokens=tuning.max_num_batched_tokens or defaults.batched_tokens,
            max_num_seqs=tuning.max_num_seqs or defaults.sequences,
            max_model_len=length,
            vocab_size=spec.vocab_size,
            steps_in_flight=config.steps_in_flight or defaults.steps_in_flight,
            prefix_cache=tuning.prefix_cache,
            block_bytes=decoder.block_bytes,
            weight_bytes=decoder.weight_bytes,
        )
        slice_rows = max(1, defaults.logits // spec.vocab_size)
        self.seats = inputs.Seats(self.limits, kernels.device)
        self.sampler = Sampler(kernels, decoder.logits, self.seats.last_tokens, slice_rows)

    def _make_cache(self, config: EngineConfig, cuda: Cuda | None) -> None:
        limits = self.limits
        if cuda:
            # This step also compiles each kernel that loading has not.
            self.caches = self.decoder.new_caches(1)
            peak = cuda.peak_of(lambda: self.submit(memory.worst_step(limits)))
            size = memory.gpu_cache_bytes(config, limits.weight_bytes, peak, *cuda.memory())
        else:
            size = memory.host_cache_bytes(config, limits.weight_bytes)
        blocks = memory.count_blocks(size, limits)
        idle = blocks if cuda else limits.max_idle_blocks
        self.limits = dataclasses.replace(limits, num_blocks=blocks, max_idle_blocks=idle)
        self.caches = self.decoder.new_caches(blocks)
