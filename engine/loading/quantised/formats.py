"""A reader for each way of storing a quantised matrix, which is [outputs, inputs]."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.kernels.quantised import CODE_DTYPES, TABLES, unpack_nibbles
from engine.loading.modules import Module
from engine.loading.quantised.scheme import Rule
from engine.loading.quantised.stored import StoredMatrix
from engine.loading.tensors import wrong_shape
from engine.sizes import cdiv

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a scale that is a power of two
# A module is quantised if it has one of these, whatever the config's lists say.
MARKS = ("weight_scale", "weight_scale_inv", "qweight", "blocks", "weight.absmax")
# They serve roundings of activations. Where we do those otherwise, the scheme has a note.
ACTIVATION_KINDS = ("input_scale", "activation_scale", "input_zero_point", "input_global_scale")


@dataclass(frozen=True)
class Source:
    """A module's tensors, each checked against what the config implies."""

    module: Module
    rule: Rule
    outputs: int
    inputs: int
    device: torch.device

    @property
    def groups(self) -> int:
        return cdiv(self.inputs, self.rule.group_size or self.inputs)

    def either(self, *kinds: str) -> str:
        """Tools name one tensor differently."""
        return next((kind for kind in kinds if kind in self.module), kinds[0])

    def take(self, kind: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        tensor = self.module[kind]
        if tensor.dtype not in dtypes:
            raise self.refusal(kind, f"is {tensor.dtype}; config.json implies {dtypes[0]}")
        if tensor.shape != shape:
            raise wrong_shape(self.module.describe(kind), tensor.shape, shape)
        return tensor

    def number(self, kind: str) -> float:
        tensor = self.module[kind]
        if tensor.numel() != 1 or not 0 < float(tensor) < math.inf:
            raise self.refusal(kind, "is not one positive number")
        return float(tensor)

    def words(self, kind: str, shape: tuple[int, int]) -> Tensor:
        return self.take(kind, shape, torch.int32).to(self.device)

    def word_count(self, codes: int) -> int:
        return cdiv(codes * self.rule.bits, 32)

    def grid(self, kind: str, *dtypes: torch.dtype) -> Tensor:
        """[outputs, groups], from a value for the tensor, each row, each group or each block."""
        tensor = self.module[kind]
        by_row = tensor.shape in ((self.outputs,), (self.outputs, 1))
        if tensor.numel() == 1 or by_row:
            return self.take(kind, tuple(tensor.shape), *dtypes).view(-1, 1).expand(self.outputs, 1)
        rows = self.rule.block_rows
        blocks = self.take(kind, (cdiv(self.outputs, rows), self.groups), *dtypes)
        return blocks[torch.arange(self.outputs) // rows]

    def group_of_each_input(self, kind: str) -> Tensor | None:
        if kind not in self.module and not self.rule.act_order:
            return None
        groups = self.take(kind, (self.inputs,), torch.int32, torch.int64).long()
        if groups.min() < 0 or groups.max() >= self.groups:
            raise self.refusal(kind, f"names a group beyond the {self.groups} that there are")
        return groups

    def refusal(self, kind: str, problem: str) -> EngineError:
        return EngineError(f"{self.module.describe(kind)} {problem}.")


def is_quantised(module: Module) -> bool:
    return any(kind in module for kind in MARKS)


def read(source: Source) -> StoredMatrix:
    source.module.skip(*ACTIVATION_KINDS, "weight_shape")
    return READERS[source.rule.format](source)


def _bytes(source: Source) -> StoredMatrix:
    """FP8 and int8, from every tool. Despite its name, `weight_scale_inv` multiplies."""
    rule = source.rule
    codes = source.take("weight", (source.outputs, source.inputs), CODE_DTYPES[rule.element])
    scales = source.grid(source.either("weight_scale", "weight_scale_inv"), *FLOATS, *EXPONENTS)
    if scales.dtype in EXPONENTS:
        scales = _powers_of_two(scales)
    zeros = source.grid("weight_zero_point", torch.int8) if rule.zeros else None
    return StoredMatrix(codes, scales, rule.group_size, zeros, input_scale=_input_scale(source))


def _packed(source: Source) -> StoredMatrix:
    """compressed-tensors' integers. Codes are packed along the inputs, zeros along the outputs."""
    rule = source.rule
    words = source.words("weight_packed", (source.outputs, source.word_count(source.inputs)))
    zeros = None
    if rule.zeros:
        packed = source.words(
            "weight_zero_point", (source.word_count(source.outputs), source.groups)
        )
        zeros = _signed(_unpack(packed.T, rule.bits, source.outputs).T, rule.bits)
    return StoredMatrix(
        codes=_codes(_unpack(words, rule.bits, source.inputs), rule.bits),
        scales=source.grid("weight_scale", *FLOATS),
        group_size=rule.group_size,
        zeros=zeros,
        groups=source.group_of_each_input("weight_g_idx"),
        input_scale=_input_scale(source),
    )


def _awq(source: Source) -> StoredMatrix:
    """All is stored transposed, and a word holds the outputs 0 2 4 6 1 3 5 7."""

    def unpacked(kind: str, length: int) -> Tensor:
        words = source.words(kind, (length, source.word_count(source.outputs)))
        nibbles = unpack_nibbles(words.contiguous().view(torch.uint8))
        return nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1)[:, : source.outputs].T

    scales = source.take("scales", (source.groups, source.outputs), *FLOATS).T
    zeros = _signed(unpacked("qzeros", source.groups), 4)
    return StoredMatrix(unpacked("qweight", source.inputs), scales, source.rule.group_size, zeros)


def _gptq(source: Source) -> StoredMatrix:
    """All is stored transposed. Codes are packed along the inputs, zeros along the outputs."""
    rule = source.rule
    words = source.words("qweight", (source.word_count(source.inputs), source.outputs))
    packed = source.words("qzeros", (source.groups, source.word_count(source.outputs)))
    if rule.format == "gptq":  # its first version took 1 from each zero, a word at a time
        packed = packed + (0x11111111 if rule.bits == 4 else 0x01010101)
    zeros = _signed(_unpack(packed, rule.bits, source.outputs).T, rule.bits)
    return StoredMatrix(
        codes=_codes(_unpack(words.T, rule.bits, source.inputs), rule.bits),
        scales=source.take("scales", (source.groups, source.outputs), *FLOATS).T,
        group_size=rule.group_size,
        zeros=zeros if rule.zeros or zeros.any() else None,
        groups=source.group_of_each_input("g_idx"),
    )


def _nvfp4(source: Source) -> StoredMatrix:
    """Beside each group's scale, compressed-tensors has a divisor and ModelOpt a factor."""
    if "weight_packed" in source.module:
        kind, gain = "weight_packed", 1 / source.number("weight_global_scale")
    else:
        kind, gain = "weight", source.number("weight_scale_2")
    pairs = source.take(kind, (source.outputs, source.inputs // 2), torch.uint8)
    scales = source.take("weight_scale", (source.outputs, source.groups), torch.float8_e4m3fn)
    codes = unpack_nibbles(pairs.to(source.device))
    return StoredMatrix(codes, scales.bfloat16(), source.rule.group_size, gain=gain)


def _mxfp4(source: Source) -> StoredMatrix:
    grid = (source.outputs, source.groups)
    if "blocks" in source.module:
        pairs = source.take("blocks", (*grid, 16), torch.uint8).flatten(1)
    else:
        pairs = source.take("weight_packed", (source.outputs, source.inputs // 2), torch.uint8)
    scales = _powers_of_two(source.take(source.either("scales", "weight_scale"), grid, *EXPONENTS))
    return StoredMatrix(unpack_nibbles(pairs.to(source.device)), scales, source.rule.group_size)


def _nf4(source: Source) -> StoredMatrix:
    """bitsandbytes flattens the matrix, so a block can run on into the next row."""
    shape = (source.outputs, source.inputs)
    count = math.prod(shape)
    state_kind = "weight.quant_state.bitsandbytes__nf4"
    state = json.loads(source.module[state_kind].numpy().tobytes())
    if tuple(state["shape"]) != shape:
        raise wrong_shape(source.module.describe(state_kind), state["shape"], shape)
    if tuple(source.take("weight.quant_map", (16,), torch.float32).tolist()) != TABLES["nf4"]:
        raise source.refusal("weight.quant_map", "is not the table of NF4")
    pairs = source.module["weight"].flatten().view(torch.uint8)  # FSDP stores them as floats
    if len(pairs) != cdiv(count, 2):
        raise source.refusal("weight", f"has {len(pairs)} bytes, for a matrix of shape {shape}")
    high_first = unpack_nibbles(pairs.to(source.device)[:, None]).flip(1)

    block = state["blocksize"]
    group_size = math.gcd(block, source.inputs)
    scales = _absmax(source, state, cdiv(count, block)).repeat_interleave(block // group_size)
    scales = scales[: count // group_size].view(source.outputs, -1)
    return StoredMatrix(high_first.flatten()[:count].view(shape), scales, group_size)


def _absmax(source: Source, state: dict, blocks: int) -> Tensor:
    """With double quantisation, the scales are themselves 8-bit codes in blocks."""
    if "nested_blocksize" not in state:
        return source.take("weight.absmax", (blocks,), torch.float32)
    size = state["nested_blocksize"]
    codes = source.take("weight.absmax", (blocks,), torch.uint8)
    table = source.take("weight.nested_quant_map", (256,), torch.float32)
    scales = source.take("weight.nested_absmax", (cdiv(blocks, size),), torch.float32)
    return table[codes.int()] * scales.repeat_interleave(size)[:blocks] + state["nested_offset"]


def _input_scale(source: Source) -> float:
    if source.rule.activations != "static":
        return 0.0
    return source.number(source.either("input_scale", "activation_scale"))


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned codes in each row of int32, from the lowest bits up."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return (unpack_nibbles(octets) if bits == 4 else octets)[:, :count]


def _signed(unsigned: Tensor, bits: int) -> Tensor:
    return (unsigned - (1 << bits - 1)).view(torch.int8)


def _codes(unsigned: Tensor, bits: int) -> Tensor:
    return unsigned if bits == 4 else _signed(unsigned, bits)  # int4's table starts at -8


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).bfloat16()


READERS: dict[str, Callable[[Source], StoredMatrix]] = {
    "bytes": _bytes,
    "packed": _packed,
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
    "nf4": _nf4,
}
