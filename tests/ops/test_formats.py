"""The stored formats' numbers, and that every CPU backend multiplies by them."""

import gguf
import pytest
import torch

from specstep.ops.formats import GGUF_BLOCKS, Float8, GgufBlocks, GroupedInts, dense, round_to_int4
from specstep.ops.select import select_backend
from support.formats import KINDS, random_stored


def test_block_sizes_are_those_of_gguf():
    for kind, sizes in GGUF_BLOCKS.items():
        assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]] == sizes


def test_grouped_integers_by_hand():
    levels = torch.tensor([[0x21, 0xF3, 0x00]], dtype=torch.uint8)
    scales, zeros = torch.tensor([[0.5, -2, 4]]), torch.tensor([[1, 5, 2]], dtype=torch.uint8)
    assert GroupedInts(4, 5, 2, levels, scales).dequantize().tolist() == [[-3.5, -3, 10, -14, -32]]
    order = torch.tensor([1, 2, 3, 4, 0], dtype=torch.int32)
    matrix = GroupedInts(4, 5, 2, levels, scales, zeros, order)
    assert matrix.dequantize().tolist() == [[-8, 0, 0.5, 4, -20]]


def test_float8_by_hand():
    values = torch.tensor([[1.5, -448, 0.25]]).to(torch.float8_e4m3fn)
    assert Float8(2, values, torch.tensor([[2.0, 8]])).dequantize().tolist() == [[3, -896, 2]]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_can_be_taken(kind):
    matrix = random_stored(kind, 7, 256)
    whole = matrix.dequantize()
    assert whole.shape == matrix.shape == (7, 256) and 0.01 < whole.std() < 1
    for rows in (slice(2, 5), slice(7, 7), torch.tensor([6, 0])):
        assert torch.equal(matrix[rows].dequantize(), whole[rows])
    assert all(
        part.data_ptr() == matrix.tensors[name].data_ptr()
        for name, part in matrix[:3].tensors.items()
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_backend_multiplies_parts_of_different_kinds(kind):
    backend = select_backend(torch.device("cpu"))
    parts = [random_stored(kind, 40, 256), random_stored("Q6_K", 8, 256)]
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    expected = x @ torch.cat([dense(part) for part in parts]).T
    assert (backend.linear(x, backend.pack(parts)) - expected).norm() < 0.02 * expected.norm()


def test_int4_is_closer_than_q4_0_at_the_same_size():
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    blocks = gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType.Q4_0)
    ours, theirs = round_to_int4(matrix), GgufBlocks("Q4_0", torch.from_numpy(blocks))
    assert ours.nbytes == theirs.nbytes
    assert (dense(ours) - matrix).norm() < 0.97 * (dense(theirs) - matrix).norm()


def test_int4_rounds_a_row_alone_at_any_width():
    matrix = torch.randn(1500, 77, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix[3] = 0
    whole = round_to_int4(matrix).dequantize()
    assert whole.shape == matrix.shape and not whole[3].any()
    assert (whole - matrix).norm() < 0.1 * matrix.float().norm()
    assert torch.equal(round_to_int4(matrix[849:854]).dequantize(), whole[849:854])
