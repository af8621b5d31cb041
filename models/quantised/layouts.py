"""Turns one layer's tensors, as each library packs them, into a stored format.

A layer's tensors are given by the last part of their names. Whatever does not fit raises
`ValueError`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from specstep.models.quantised.scheme import Scheme
from specstep.models.weights import FLOAT_DTYPES
from specstep.ops.formats import Float8, GroupedInts, Stored, pack_nibbles, unpack_nibbles

Layer: TypeAlias = Mapping[str, Tensor]

# Of AWQ's eight outputs in a word, the one that each four bits hold, from the lowest up.
_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)
_WEIGHTS_AT_ONCE = 2**22


def read_layer(layer: Layer, scheme: Scheme) -> Stored:
    """Returns the layer's matrix. Where the packing is ours already, nothing is copied."""
    if "qweight" in layer:
        return _awq(layer, scheme) if scheme.layout == "awq" else _gptq(layer, scheme)
    if "weight_packed" in layer:
        return _packed(layer, scheme)
    return _scaled(layer, scheme)


def _awq(layer: Layer, scheme: Scheme) -> GroupedInts:
    words = _take(layer, "qweight", [torch.int32], None, None)
    inputs, outputs = len(words), 8 * words.shape[1]
    scales = _take(layer, "scales", FLOAT_DTYPES, None, outputs).T
    zeros = _awq_rows(_take(layer, "qzeros", [torch.int32], scales.shape[1], outputs // 8))
    pieces = words.split(max(_WEIGHTS_AT_ONCE // (8 * inputs), 1), dim=1)
    levels = torch.cat([pack_nibbles(_awq_rows(piece)) for piece in pieces])
    return _grouped(4, inputs, levels, scales, zeros, scheme)


def _awq_rows(words: Tensor) -> Tensor:
    """Unpacks `[columns, outputs / 8]` int32 into `[outputs, columns]` uint8."""
    words = words.T.contiguous()
    rows = words.new_empty((len(words), 8, words.shape[1]), dtype=torch.uint8)
    for place, output in enumerate(_AWQ_OUTPUTS):
        rows[:, output] = words >> 4 * place & 15
    return rows.flatten(0, 1)


def _gptq(layer: Layer, scheme: Scheme) -> GroupedInts:
    words = _take(layer, "qweight", [torch.int32], None, None)
    outputs = words.shape[1]
    scales = _take(layer, "scales", FLOAT_DTYPES, None, outputs).T
    packed_zeros = _take(layer, "qzeros", [torch.int32], scales.shape[1], None)
    bits = _bits(packed_zeros.shape[1], outputs)
    zeros = _unpacked(packed_zeros, bits)[:, :outputs].T
    if scheme.layout != "gptq_v2":  # The first version stores each zero less one.
        zeros = zeros + 1 & 2**bits - 1
    inputs = layer["g_idx"].numel() if "g_idx" in layer else 32 * len(words) // bits
    _take(layer, "qweight", [torch.int32], -(-inputs * bits // 32), outputs)
    matrix = _grouped(bits, inputs, _bytes(words.T), scales, zeros, scheme)
    return _in_group_order(matrix, layer, "g_idx")


def _packed(layer: Layer, scheme: Scheme) -> GroupedInts:
    """Reads compressed-tensors' `pack-quantized`."""
    outputs, inputs = _take(layer, "weight_shape", [torch.int32, torch.int64], 2).tolist()
    words = _take(layer, "weight_packed", [torch.int32], outputs, None)
    bits = _bits(words.shape[1], inputs)
    scales = _by_row(_take(layer, "weight_scale", FLOAT_DTYPES), outputs, scheme)
    zeros = layer.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        shape = (-(-outputs * bits // 32), scales.shape[1])
        zeros = _unpacked(_take(layer, "weight_zero_point", [torch.int32], *shape).T, bits)
        zeros = zeros[:, :outputs].T
    else:
        zeros = _signed_zeros(layer, bits, outputs, scheme)
    matrix = _grouped(bits, inputs, _bytes(words), scales, zeros, scheme)
    return _in_group_order(matrix, layer, "weight_g_idx")


def _scaled(layer: Layer, scheme: Scheme) -> Stored:
    """Reads a `weight` of FP8 or int8. Despite its name, `weight_scale_inv` multiplies it too."""
    weight = _take(layer, "weight", [torch.float8_e4m3fn, torch.int8], None, None)
    outputs, inputs = weight.shape
    name = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
    scales = _by_row(_take(layer, name, (*FLOAT_DTYPES, torch.float8_e8m0fnu)), outputs, scheme)
    if weight.dtype == torch.int8:
        zeros = _signed_zeros(layer, 8, outputs, scheme)
        matrix = _grouped(8, inputs, weight.view(torch.uint8) ^ 128, scales, zeros, scheme)
        return _in_group_order(matrix, layer, "weight_g_idx")
    if "weight_g_idx" in layer or layer.get("weight_zero_point", torch.zeros(1)).float().any():
        raise ValueError("FP8 with zero points or a weight_g_idx is not supported")
    size = _group_size(inputs, scales.shape[1], scheme.group_sizes)
    return Float8(size, weight, scales.float().contiguous())


def _take(layer: Layer, name: str, dtypes: Sequence[torch.dtype], *shape: int | None) -> Tensor:
    """Returns a tensor of one of these types and, if a shape is given, of that shape."""
    if name not in layer:
        raise ValueError(f"it lacks the tensor {name}")
    tensor = layer[name]
    if tensor.dtype not in dtypes:
        raise ValueError(f"its {name} is stored as {tensor.dtype}, which is not supported")
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not tensor.numel() or (shape and not fits):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not [{wanted}]")
    return tensor


def _bits(words: int, count: int) -> Literal[4, 8]:
    """Says how wide `count` integers are that fill so many words."""
    if words == -(-count // 8):
        return 4
    if words == -(-count // 4):
        return 8
    raise ValueError(f"it packs {count} numbers in {words} words, so not in 4 or 8 bits each")


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    return unpack_nibbles(_bytes(words)) if bits == 4 else _bytes(words)


def _group_size(count: int, groups: int, stated: Sequence[int]) -> int:
    if groups == 1:
        return count
    for size in (*stated, max(count // groups, 1)):
        if -(-count // size) == groups and (size in stated or size * groups == count):
            return size
    raise ValueError(f"its {groups} scales for {count} weights fit no group size of its config")


def _by_row(values: Tensor, outputs: int, scheme: Scheme) -> Tensor:
    """Spreads a value for the tensor, or for each row, group or block, to `[outputs, groups]`."""
    if values.dtype == torch.float8_e8m0fnu:
        values = values.float()
    values = values.reshape(len(values) if values.dim() else 1, -1)
    if len(values) == outputs:
        return values
    rows = _group_size(outputs, len(values), scheme.block_rows)
    return values[torch.arange(outputs) // rows]


def _signed_zeros(layer: Layer, bits: int, outputs: int, scheme: Scheme) -> Tensor | None:
    if "weight_zero_point" not in layer:
        return None
    zeros = _by_row(_take(layer, "weight_zero_point", [torch.int8]), outputs, scheme)
    return (zeros.int() + 2 ** (bits - 1) & 2**bits - 1).to(torch.uint8)


def _grouped(
    bits: Literal[4, 8],
    inputs: int,
    levels: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    scheme: Scheme,
) -> GroupedInts:
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(f"it has {list(zeros.shape)} zeros for {list(scales.shape)} scales")
    zeros = None if zeros is None or (zeros == 2 ** (bits - 1)).all() else zeros.contiguous()
    size = _group_size(inputs, scales.shape[1], scheme.group_sizes)
    levels = levels[:, : -(-inputs * bits // 8)]
    return GroupedInts(bits, inputs, size, levels, scales.contiguous(), zeros)


def _in_group_order(matrix: GroupedInts, layer: Layer, name: str) -> GroupedInts:
    """Brings together the inputs that a `g_idx` puts in one group."""
    if name not in layer:
        return matrix
    group_of = _take(layer, name, [torch.int32, torch.int64], matrix.inputs).long()
    in_turn = torch.arange(matrix.inputs) // matrix.group_size
    # compressed-tensors leaves it at -1 where it is not used.
    if group_of.equal(in_turn) or (group_of == -1).all():
        return matrix
    groups, order = group_of.sort(stable=True)
    if not groups.equal(in_turn):
        raise ValueError(f"its {name} does not put {matrix.group_size} inputs in each group")
    if matrix.bits == 8:
        return replace(matrix, levels=matrix.levels.index_select(1, order), order=order.int())
    pieces = matrix.levels.split(max(_WEIGHTS_AT_ONCE // matrix.inputs, 1))
    levels = [pack_nibbles(unpack_nibbles(rows).index_select(1, order)) for rows in pieces]
    return replace(matrix, levels=torch.cat(levels), order=order.int())
