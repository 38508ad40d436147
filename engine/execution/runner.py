"""The executor for one device: a whole model, or one rank of it."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.config import EngineConfig, Limits
from engine.errors import EngineError
from engine.execution import inputs, memory
from engine.execution.cache_memory import CacheMemory
from engine.execution.cuda import Cuda, require_usable_gpu
from engine.execution.forward import ForwardPass
from engine.execution.loaders import select_loader
from engine.execution.memory_estimate import MemoryEstimate
from engine.execution.model_loader import LoadedModel
from engine.execution.pooler import Pooler, with_whole_prompts
from engine.execution.ranks import Ranks
from engine.execution.sampler import Sampler
from engine.execution.sampling_stage import SamplingStage
from engine.execution.slabs import SlabPlan
from engine.execution.steering import Steering
from engine.fallback.choice import open_checkpoint
from engine.kernels import select_kernels
from engine.kernels.interface import Capturable
from engine.loading.base_checkpoint import BaseCheckpoint
from engine.machine import usable_memory
from engine.step import Sampled, Step


class Runner:
    def __init__(
        self,
        config: EngineConfig,
        cuda: Cuda | None = None,
        on_phase: Callable[[str], None] | None = None,
    ) -> None:
        on_phase = on_phase or (lambda _: None)
        checkpoint = open_checkpoint(config)
        config = checkpoint.adjust(config)
        length = checkpoint.context_length(config.max_model_len)
        self._whole_prompts = bool(checkpoint.pooler and checkpoint.pooler.whole_prompts)
        if self._whole_prompts:
            config = with_whole_prompts(config, length)
        tuning = config.tuning
        checkpoint.require_layout(config.tp, config.pp)
        if config.device == "cuda":
            require_usable_gpu(config.rank)
        self.ranks = Ranks(config)
        dtype = checkpoint.resolve_dtype(config.dtype, config.device)
        self.kernels = select_kernels(
            tuning.kernels, config.device, dtype, tuning.reproducible, config.kv_cache_dtype
        )
        loader = select_loader(config, checkpoint, self.kernels, self.ranks)
        self.numerics = dataclasses.replace(loader.numerics, tp=config.tp)
        if not self.ranks.agree(f"{self.numerics.kernels} {self.kernels.block_size}"):
            raise EngineError(
                f"A replica's ranks need the same kernels, but only some of them have "
                f"{self.numerics.kernels} on {self.numerics.device}. Run pipeline.doctor on each "
                "node, or set engine.kernels=reference."
            )
        # On a CPU, receiving blocks. The last stage would hold up the steps that feed the others.
        self._runs_when_awaited = config.pp > 1 and config.device == "cpu"
        cuda = cuda or (Cuda() if config.device == "cuda" else None)
        try:
            self._require_room(config, checkpoint, cuda)
            compiles = isinstance(self.kernels, Capturable)
            on_phase("compiling" if compiles else "loading")
            self.tuning_table = loader.prepare_kernels()
            on_phase("loading")
            loaded = loader.load(length)
            self.tuning_table |= loaded.tuning_table or {}
            self._assemble(config, loaded, length)
            on_phase("compiling" if compiles else "loading")
            self._make_cache(config, cuda)
            if cuda and config.graphs and loaded.capturable:
                self.forward.capture_graphs(cuda, self.limits)
        except (torch.OutOfMemoryError, OSError) as error:
            raise EngineError(
                f"Loading {config.model} in {dtype} and its KV cache failed: {error}"
            ) from None

    def submit(self, step: Step) -> Callable[[], Sampled]:
        self.ranks.announce(step)
        if self._runs_when_awaited:
            return lambda: self._run(step)()
        return self._run(step)

    def follow(self) -> None:
        for step in self.ranks.announced():
            self._run(step)

    def _run(self, step: Step) -> Callable[[], Sampled]:
        """Queues the forward pass and the sampling, and returns what waits for the tokens."""
        if self.pooler:
            return self._pool(step, self.pooler)
        if self.ranks.parallel.rank == 0:
            self.sampler.add_requests(step.new_requests)
        chunks = inputs.Chunks.of(step)
        sampler_rows = inputs.SamplerRows.of(step, chunks)
        logits_indices = inputs.logits_indices(step, sampler_rows)
        hidden = self._compute(step, chunks, logits_indices)
        if self.ranks.parallel.last:
            return self.sampling_stage.run(step, sampler_rows, logits_indices, hidden)
        return _no_results

    def _pool(self, step: Step, pooler: Pooler) -> Callable[[], Sampled]:
        chunks = inputs.Chunks.of(step)
        hidden = self._compute(step, chunks, pooler.rows(step, chunks))
        if self.ranks.parallel.rank == 0 and hidden is not None and len(hidden):
            return pooler.pool(hidden, chunks)
        return _no_results

    def _compute(self, step: Step, chunks: inputs.Chunks, rows: np.ndarray) -> Tensor | None:
        """The last stage gets the hidden states of these rows. The others hand theirs on."""
        self.forward.update(step)
        self.forward.memory.copy(step.copies_before)
        hidden = self.forward.run(step, chunks, rows) if step.tokens else None
        self.forward.memory.copy(step.copies_after)
        if hidden is not None and not self.ranks.parallel.last:
            self.ranks.send(hidden)
        return hidden

    def _require_room(
        self, config: EngineConfig, checkpoint: BaseCheckpoint, cuda: Cuda | None
    ) -> None:
        free, total = cuda.memory() if cuda else (None, usable_memory())
        actual = dataclasses.replace(config, device="cuda", dtype=self.numerics.dtype)
        MemoryEstimate(checkpoint, actual if cuda else config, total, free).require_weights()

    def _assemble(self, config: EngineConfig, loaded: LoadedModel, length: int) -> None:
        kernels = self.kernels
        model = loaded.model
        defaults = memory.DEFAULTS[config.device]
        plan = SlabPlan(self.ranks.of_each_stage(model.cache_specs), kernels.block_bytes)
        self.limits = Limits(
            block_size=kernels.block_size,
            num_slabs=1,  # until the cache is sized
            max_idle_slabs=1,
            max_num_batched_tokens=memory.batched_tokens(config),
            max_num_seqs=memory.sequences(config),
            max_model_len=length,
            vocab_size=loaded.vocab_size,
            steps_in_flight=config.steps_in_flight or max(defaults.steps_in_flight, config.pp),
            prefix_cache=config.tuning.prefix_cache,
            cache_groups=plan.groups,
            slab_bytes=plan.slab_bytes(model.cache_specs),
            weight_bytes=loaded.weight_bytes,
            stages=config.pp,
            sees_images=loaded.images is not None,
            pools=loaded.pooler is not None,
            whole_prompts=self._whole_prompts,
        )
        self.input_batch = inputs.InputBatch(self.limits, model.cache_specs, kernels)
        cache_memory = CacheMemory(kernels, model.cache_specs, plan)
        self.forward = ForwardPass(
            model, loaded.images, self.ranks, self.input_batch, cache_memory, loaded.encoder_inputs
        )
        self.pooler = loaded.pooler
        # Only rank 0 samples, so only it has counts.
        vocab_size = loaded.vocab_size if self.ranks.parallel.rank == 0 and not self.pooler else 0
        self.steering = Steering(kernels, self.limits.max_num_seqs, vocab_size)
        slice_rows = memory.logit_rows(config, loaded.vocab_size)
        self.sampler = Sampler(
            kernels, model.logits, self.steering, self.input_batch.last_tokens, slice_rows
        )
        blank = torch.zeros(1, loaded.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self.sampling_stage = SamplingStage(
            self.sampler, self.ranks, self.input_batch.last_tokens, blank
        )

    def _make_cache(self, config: EngineConfig, cuda: Cuda | None) -> None:
        limits = self.limits
        forward = self.forward
        images = forward.images
        if not limits.cache_groups:  # nothing to size, and an eager model may fail the worst steps
            size = 0.0
        elif cuda:
            # This step also compiles each kernel that loading has not.
            forward.memory.allocate(slabs=1)
            peak = cuda.peak_of(lambda: [*map(self._run, memory.worst_steps(limits))])
            if images:  # added, since the features that it keeps are there during a step
                peak += cuda.peak_of(lambda: images.encode_largest(limits.max_model_len))
            tables = self.steering.counts.nbytes + self.input_batch.nbytes
            size = memory.gpu_cache_bytes(config, limits.weight_bytes, tables, peak, *cuda.memory())
        else:
            size = memory.host_cache_bytes(config, limits.weight_bytes)
        slabs = self.ranks.least(memory.count_slabs(size, limits))
        idle = slabs if cuda else memory.IDLE_BYTES // max(1, limits.slab_bytes)
        self.limits = dataclasses.replace(limits, num_slabs=slabs, max_idle_slabs=idle)
        forward.memory.allocate(slabs)


def _no_results() -> Sampled:
    return Sampled([], [], [])
