"""The one decoder. A spec gives its shape, and the kernels do its arithmetic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import NO_WINDOW, Batch, Heads, Kernels, Matrix
from engine.models.loader import Weights
from engine.models.spec import Spec


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    qk_norms: tuple[Tensor, Tensor] | None
    window: int
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Decoder:
    """Every parameter comes into being by being read, so none can be left unfilled."""

    def __init__(self, spec: Spec, weights: Weights, angles: Tensor, kernels: Kernels) -> None:
        self.spec = spec
        self.kernels = kernels
        self.heads = Heads(spec.heads, spec.kv_heads, spec.head_dim)
        self.angles = angles.to(kernels.device)
        self.weight_bytes = 0
        self._weights = weights
        width = spec.hidden_size
        self.embedding = self._matrix(None, width, False, embedding=spec.vocab_size)
        self.layers = [self._layer(index) for index in range(spec.layers)]
        self.final_norm = self._norm(None, "final_norm", width)
        # As in Transformers, a stored head wins over the config's word that it is tied.
        tied = spec.tied_head and not weights.has("head")
        self.head = (
            self.embedding if tied else self._matrix(None, width, False, head=spec.vocab_size)
        )

    @property
    def block_bytes(self) -> int:
        return len(self.layers) * self.kernels.block_bytes(self.heads)

    def new_caches(self, blocks: int) -> list[Tensor]:
        return [self.kernels.new_cache(blocks, self.heads) for _ in self.layers]

    def forward(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """Fills the caches, and returns the final hidden state of the `wanted` tokens."""
        k, eps = self.kernels, self.spec.norm_eps
        residual, update = k.embed(batch.tokens, self.embedding), None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = k.linear(k.add_norm(residual, update, layer.attention_norm, eps), layer.qkv)
            x = k.rope_and_store(x, cache, batch, self.heads, self.angles, layer.qk_norms, eps)
            x = k.attention(x, cache, batch, self.heads, layer.window)
            if layer is self.layers[-1]:  # the other tokens have left all that is needed of them
                x, residual = x[batch.wanted], residual[batch.wanted]
            x = k.add_norm(residual, k.linear(x, layer.attention_out), layer.mlp_norm, eps)
            update = k.linear(k.gated_silu(k.linear(x, layer.gate_up)), layer.down)
        return k.add_norm(residual, update, self.final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head).float()

    def _layer(self, i: int) -> Layer:
        spec, dim = self.spec, self.spec.head_dim
        width, inner = spec.hidden_size, spec.intermediate_size
        q, kv = spec.heads * dim, spec.kv_heads * dim
        return Layer(
            attention_norm=self._norm(i, "attention_norm", width),
            qkv=self._matrix(i, width, spec.qkv_bias, query=q, key=kv, value=kv),
            qk_norms=(
                (self._norm(i, "query_norm", dim), self._norm(i, "key_norm", dim))
                if spec.qk_norm
                else None
            ),
            window=spec.windows[i] or NO_WINDOW,
            attention_out=self._matrix(i, q, spec.attention_out_bias, attention_out=width),
            mlp_norm=self._norm(i, "mlp_norm", width),
            gate_up=self._matrix(i, width, spec.mlp_bias, gate=inner, up=inner),
            down=self._matrix(i, inner, spec.mlp_bias, down=width),
        )

    def _norm(self, layer: int | None, module: str, width: int) -> Tensor:
        weight = self._weights.read(module, layer, "weight", (width,))
        return weight.to(self.kernels.device, self.kernels.dtype, copy=True)

    def _matrix(self, layer: int | None, inputs: int, has_bias: bool, **outputs: int) -> Matrix:
        """One matrix from the named modules, stacked."""

        def stack(kind: str, *shape: int) -> Tensor:
            parts = [self._weights.read(m, layer, kind, (n, *shape)) for m, n in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        matrix = self.kernels.pack(stack("weight", inputs), stack("bias") if has_bias else None)
        self.weight_bytes += matrix.data.nbytes
        return matrix
