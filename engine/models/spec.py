"""What distinguishes one decoder from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from engine.errors import Unsupported
from engine.models.layers.specs import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerInputsSpec,
    MixerSpec,
    MlpAndExpertsSpec,
    MlpSpec,
    SharedKvSpec,
    Weights,
)
from engine.models.sharding import ParallelConfig

Raw = dict[str, Any]  # a config.json

# Transformers' names for each activation of the kernels.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
}


class EncoderSpec(NamedTuple):
    """Makes the layers BERT's: each token sees the whole prompt, and the norms come last."""

    token_types: int
    first_position: int  # the row of the table of positions at which a prompt starts
    classifier: tuple[str, str]  # the stored names of its two layers


@dataclass(frozen=True)
class Spec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied_head: bool
    mixers: tuple[MixerSpec, ...]  # for each layer
    mlps: tuple[FeedForwardSpec, ...]  # likewise
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    output_norms: bool = False  # on what the mixer and the MLP add to the residual
    scaled_layers: bool = False  # a stored number multiplies the residual after each layer
    embedding_scale: float = 1.0
    learned_positions: int = 0  # the rows of their table
    layer_inputs: LayerInputsSpec | None = None
    logits_cap: float = 0.0
    encoder: EncoderSpec | None = None

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def experts(self) -> ExpertsSpec | None:
        """They are alike in all layers that have them."""
        for mlp in self.mlps:
            if isinstance(mlp, MlpAndExpertsSpec):
                return mlp.experts
            if isinstance(mlp, ExpertsSpec):
                return mlp
        return None

    @property
    def last_cut(self) -> int:
        """The last layer at which a stage can start, since layers that share KV stay together."""
        sources = [mixer.source for mixer in self.mixers if isinstance(mixer, SharedKvSpec)]
        return min(sources, default=self.layers - 1)

    @property
    def stage_width(self) -> int:
        """Of what a stage hands on: the residual, and the embeddings if every layer needs them."""
        return 2 * self.hidden_size if self.layer_inputs else self.hidden_size

    @property
    def layer_weights(self) -> float:
        """Those that a token meets in an average layer."""
        whole = ParallelConfig()
        held = sum(sum(self.weights_in(layer, whole).values()) for layer in range(self.layers))
        idle = sum(mlp.idle_weights(self.hidden_size) for mlp in self.mlps)
        return (held - idle) / self.layers

    @property
    def key_weights(self) -> float:
        """The multiply-adds for each key that a token sees, in an average layer."""
        return sum(mixer.key_weights for mixer in self.mixers) / self.layers

    def weights_in(self, layer: int, parallel: ParallelConfig) -> Weights:
        width = self.hidden_size
        weights = self.mixers[layer].weights(width, parallel)
        weights |= self.mlps[layer].weights(width, parallel)
        if self.layer_inputs:
            modules = ("inputs_projection", "input_gate", "input_out")
            weights |= dict.fromkeys(modules, self.layer_inputs.width * width)
        return weights

    def caching_layers(self, parallel: ParallelConfig) -> list[int]:
        """Those of a stage that have a cache of their own."""
        return [i for i in parallel.layers(self) if not isinstance(self.mixers[i], SharedKvSpec)]

    # Released names, for programs that read a checkpoint's sizes. Each is of the first such layer.

    @property
    def heads(self) -> int:
        return self._attention.heads

    @property
    def kv_heads(self) -> int:
        return self._attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self._attention.head_dim

    @property
    def intermediate_size(self) -> int:
        sizes = [mlp.size for mlp in self.mlps if isinstance(mlp, MlpSpec)]
        return sizes[0] if sizes or not self.experts else self.experts.expert.size

    @property
    def _attention(self) -> AttentionSpec:
        for mixer in self.mixers:
            if isinstance(mixer, AttentionSpec):
                return mixer
        raise AttributeError("This model has no layer of plain attention; see its mixers")


@dataclass(frozen=True)
class Family:
    """Maps an architecture's config and weight names onto the decoder."""

    architectures: tuple[str, ...]
    spec: Callable[[Any], Spec]  # from a Transformers config
    # The decoder's name for a module -> the checkpoint's. Those that share one are stored stacked.
    modules: Mapping[str, str]
    text_config: Callable[[Raw], Raw] = dict  # the decoder's part of config.json
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]
    unused: tuple[str, ...] = ()  # parts of the names of tensors that are left unread on purpose
    transposed_experts: bool = False  # fused ones are stored [experts, inputs, outputs]
    draft_layers: bool = False  # layers past the last may be stored, for speculation

    @property
    def layer_prefix(self) -> str:
        """What comes before the layer's number in the names of its tensors."""
        return self.modules["attention_norm"].partition("{}")[0]

    def inside(self, architecture: str, text_type: str, towers: tuple[str, ...]) -> "Family":
        """The same decoder in a multimodal checkpoint, whose `towers` text does not need."""
        return replace(
            self,
            architectures=(architecture,),
            text_config=partial(nested_text_config, model_type=text_type),
            unused=self.unused + towers,
        )


def activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise Unsupported(f"The activation {name} is not supported, only {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def require(settings: Mapping[str, Any], **needed: Any) -> None:
    """Refuses a setting that would change the arithmetic in a way that the decoder lacks."""
    for key, value in needed.items():
        if (settings.get(key, value) or None) != (value or None):
            raise Unsupported(f"{key}={settings[key]} is not supported, only {key}={value}.")


def architecture_of(raw: Raw) -> str:
    return (raw.get("architectures") or [""])[0]


def nested_text_config(raw: Raw, model_type: str) -> Raw:
    """Of a multimodal checkpoint."""
    text = raw.get("text_config") or {}
    require(text, model_type=model_type)
    dtype = {key: raw[key] for key in ("dtype", "torch_dtype") if key in raw}
    tied = {"tie_word_embeddings": True} if raw.get("tie_word_embeddings") else {}
    return dtype | text | tied | {"model_type": model_type}
