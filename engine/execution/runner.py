"""The executor for one device."""

from collections.abc import Callable

import numpy as np
import torch

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.execution.inputs import build_batch, upload
from engine.execution.memory import LOGITS, plan_limits
from engine.execution.sampler import Choices, choose
from engine.kernels import select_kernels
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.loader import Weights
from engine.models.rope import rope_angles
from engine.step import Draw, Sampled, Step


class Runner:
    def __init__(self, config: EngineConfig) -> None:
        checkpoint = Checkpoint(config.model, config.revision)
        spec, length = checkpoint.spec, checkpoint.context_length(config.max_model_len)
        dtype = checkpoint.resolve_dtype(config.dtype, config.device)
        self.kernels = select_kernels(config.tuning.kernels, config.device, dtype)
        self.numerics = self.kernels.numerics
        weights = Weights(checkpoint)
        angles = rope_angles(checkpoint.config, spec.head_dim, length)
        try:
            self.decoder = Decoder(spec, weights, angles, self.kernels)
            self.limits = plan_limits(config, self.decoder, length)
            self.caches = self.decoder.new_caches(self.limits.num_blocks)
        except (torch.OutOfMemoryError, OSError) as error:
            raise EngineError(
                f"Loading {config.model} in {dtype} and its KV cache failed: {error}"
            ) from None
        weights.warn_of_unread()
        self._device = self.kernels.device
        self._last_tokens = upload(np.zeros(self.limits.max_num_seqs), np.int32, self._device)
        self._logit_rows = max(1, LOGITS[config.device] // spec.vocab_size)

    @torch.no_grad()
    def submit(self, step: Step) -> Callable[[], Sampled]:
        hidden = self.decoder.forward(build_batch(step, self._last_tokens), self.caches)
        draws = step.draws
        if not draws:
            return lambda: Sampled([], [], [])
        wanted = [draw.request.params.logprobs for draw in draws]
        choices = self._choose(hidden, draws, max(count or 0 for count in wanted))
        seats = upload([draw.seat for draw in draws], np.int64, self._device)
        self._last_tokens[seats] = choices.tokens
        host = [tensor.to("cpu", non_blocking=True) for tensor in choices]
        copied = torch.cuda.current_stream().record_event() if seats.is_cuda else None

        def wait() -> Sampled:
            if copied:
                copied.synchronize()
            tokens, logprobs, top_tokens, top_logprobs = (tensor.tolist() for tensor in host)
            top = [
                list(zip(ids[:count], values, strict=False)) if count else None
                for count, ids, values in zip(wanted, top_tokens, top_logprobs, strict=True)
            ]
            return Sampled(tokens, logprobs, top)

        return wait

    def _choose(self, hidden: torch.Tensor, draws: list[Draw], top: int) -> Choices:
        """In slices, so that the logits of a whole step never exist at once."""
        top, slices = min(top, self.limits.vocab_size), []
        for first in range(0, len(draws), self._logit_rows):
            rows = slice(first, first + self._logit_rows)
            slices.append(choose(self.kernels, self.decoder.logits(hidden[rows]), draws[rows], top))
        return Choices(*map(torch.cat, zip(*slices, strict=True)))
