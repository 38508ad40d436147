"""What the engine needs of a config.json, once Transformers has checked and completed it."""

from dataclasses import dataclass
from typing import Any

from engine.errors import Unsupported
from engine.models.spec import Family, Spec, require
from engine.pooling import PoolerSpec

# None of them follows a row's own length.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class ModelConfig:
    """Plain data, so that a process that is given it need not import Transformers."""

    spec: Spec
    max_position_embeddings: int
    stored_dtype: str
    # Transformers' `rope_parameters` for each type of layer, or under None for all of them.
    ropes: dict[str | None, dict[str, Any]]
    layer_types: tuple[str, ...]
    pooler: PoolerSpec | None = None  # in place of the head

    @classmethod
    def from_transformers(cls, config: Any, family: Family) -> "ModelConfig":
        spec = family.spec(config)
        ropes = ropes_of(config)
        for rope in ropes.values():
            if rope["rope_type"] not in ROPE_TYPES:
                raise Unsupported(
                    f"RoPE type {rope['rope_type']} is not supported, only {ROPE_TYPES}."
                )
            if rope["rope_type"] != "proportional":  # which turns a whole head, most of it by 0
                for share in {mixer.rotary.share for mixer in spec.mixers if mixer.rotary}:
                    require(rope, partial_rotary_factor=share)
        dtype = dtype_of(config)
        return cls(
            spec=spec,
            max_position_embeddings=config.max_position_embeddings,
            stored_dtype=DTYPE_ALIASES.get(dtype, dtype),
            ropes=ropes,
            layer_types=tuple(getattr(config, "layer_types", None) or ()),
        )

    @property
    def stored_itemsize(self) -> int:
        return ITEM_SIZES.get(self.stored_dtype, 4)

    @property
    def longest_context(self) -> int:
        longest = self.max_position_embeddings
        if self.spec.encoder:
            return longest - self.spec.encoder.first_position
        return max([longest, *map(yarn_context, self.ropes.values())])

    @property
    def short_context(self) -> int | None:
        """With `longrope`, the longest context that takes the short factors."""
        for rope in self.ropes.values():
            if rope["rope_type"] == "longrope":
                return rope["original_max_position_embeddings"]
        return None

    def rope_kind(self, layer: int) -> str | None:
        """A layer's key in `ropes`."""
        if not self.ropes or None in self.ropes:
            return None
        return self.layer_types[layer]


def ropes_of(config: Any) -> dict[str | None, dict[str, Any]]:
    """As `ModelConfig.ropes`."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return {None: parameters} if "rope_type" in parameters else parameters


def yarn_context(rope: dict[str, Any]) -> int:
    """Configs often state only the unscaled context. It is 0 for any other kind of RoPE."""
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return 0
    return int(rope["original_max_position_embeddings"] * rope["factor"])


def dtype_of(config: Any) -> str:
    """Transformers leaves it as text when it has no torch."""
    return str(config.dtype or "float32").removeprefix("torch.")
