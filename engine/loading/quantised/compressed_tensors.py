"""The config of compressed-tensors, which has a group of settings for each kind of module."""

import re

from engine.errors import EngineError
from engine.loading.quantised.scheme import (
    ADVICE,
    EVERY_MODULE,
    UNROUNDED,
    Rule,
    Scheme,
    group_size_of,
    require,
)
from engine.models.spec import Raw

BY_TOKEN = "The checkpoint's {} activations get a symmetric scale for each token instead."
# For each of its formats, and each type and width: our format and element.
_BYTES = {("int", 8): ("bytes", "int8"), ("float", 8): ("bytes", "e4m3")}
FORMATS = {
    **dict.fromkeys(("int-quantized", "float-quantized", "naive-quantized"), _BYTES),
    "pack-quantized": {("int", 4): ("packed", "int4"), ("int", 8): ("packed", "int8")},
    "nvfp4-pack-quantized": {("float", 4): ("nvfp4", "fp4")},
    "mxfp4-pack-quantized": {("float", 4): ("mxfp4", "fp4")},
}


def parse(config: Raw) -> Scheme:
    if config.get("transform_config"):
        raise EngineError(f"A transform_config, with its rotations, is not supported. {ADVICE}")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    require("sparsity_config.format", sparsity, "dense")
    rules: dict[str, Rule] = {}
    notes = []
    for group in (config.get("config_groups") or {}).values():
        if not group.get("weights"):  # such a group is for attention's inputs
            notes.append(UNROUNDED.format(", ".join(group["targets"])))
            continue
        rule = _weights(group["weights"], group.get("format") or config["format"])
        activations, note = _activations(group.get("input_activations"), rule)
        rule = rule._replace(activations=activations)
        rules |= dict.fromkeys(group["targets"], rule)
        if note:
            notes.append(note)
        if group.get("output_activations"):
            notes.append(UNROUNDED.format("output"))
    return Scheme(
        rules=tuple((_target(target), rules[target]) for target in sorted(rules, key=_precedence)),
        ignored=tuple(_target(name) for name in config.get("ignore") or () if not _is_class(name)),
        notes=tuple(dict.fromkeys(notes)),
    )


def _weights(weights: Raw, layout: str) -> Rule:
    require("compressed-tensors' format", layout, *FORMATS)
    kind = (weights.get("type", "int"), weights.get("num_bits", 8))
    require(f"{layout}'s (type, num_bits)", kind, *FORMATS[layout])
    strategy = weights.get("strategy") or "tensor"
    require("strategy", strategy, "tensor", "channel", "group", "tensor_group", "block")
    rows = 1
    inputs = weights.get("group_size")
    if strategy == "block":
        rows, inputs = weights["block_structure"]
    zeros = not weights.get("symmetric", True)
    if zeros:
        require("with symmetric=false, type", kind[0], "int")
    return Rule(
        *FORMATS[layout][kind],
        group_size=group_size_of(inputs),
        block_rows=max(1, rows),
        zeros=zeros,
        act_order=weights.get("actorder") in ("group", "dynamic", True),
    )


def _activations(inputs: Raw | None, rule: Rule) -> tuple[str | None, str | None]:
    """How we round them, and what the user should know of that."""
    if not inputs:
        return None, None
    kind = inputs.get("type", "int")
    bits = inputs.get("num_bits", 8)
    element = _BYTES.get((kind, bits), (None, None))[1]
    by_groups = element == "int8" and (rule.group_size or rule.zeros)
    if element != rule.element or by_groups:
        return None, UNROUNDED.format(f"{bits}-bit")
    if not inputs.get("symmetric", True):
        return "token", BY_TOKEN.format("asymmetric")
    if inputs.get("dynamic"):
        return "token", None
    if (inputs.get("strategy") or "tensor") != "tensor":
        return "token", BY_TOKEN.format("static")
    return "static", None


def _is_class(target: str) -> bool:
    return re.fullmatch(r"[A-Z]\w*", target) is not None


def _precedence(target: str) -> tuple[bool, bool, str]:
    """A module's name wins over a pattern, which wins over a class such as `Linear`."""
    return _is_class(target), target.startswith("re:"), target


def _target(target: str) -> re.Pattern:
    if target == "Embedding":
        return re.compile(".*embed_tokens")
    if _is_class(target):
        return EVERY_MODULE
    return re.compile(target[3:] if target.startswith("re:") else f"{re.escape(target)}$")
