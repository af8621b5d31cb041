from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from specstep.ops.backend import RmsNorm
from specstep.ops.formats import Float8, GroupedInts, pack_nibbles
from specstep.ops.gpu import backend as triton_backend
from specstep.ops.gpu import linear, weights
from specstep.ops.gpu.backend import TritonBackend
from specstep.ops.gpu.operands import operand, rounded_copy
from specstep.ops.gpu.trials import assert_rows_close
from specstep.ops.reference import ReferenceBackend
from specstep.ops.repacking import Recipe, Repacker
from support.formats import KINDS, random_stored
from support.triton_device import DEVICE, ON_GPU, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error::RuntimeWarning")]

FORMATS = {
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "float32": (torch.float32, None),
    "int8": (torch.bfloat16, "int8"),
    "int4": (torch.bfloat16, "int4"),
}
every_format = pytest.mark.parametrize(("dtype", "quantization"), FORMATS.values(), ids=FORMATS)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


@every_format
@pytest.mark.parametrize("fused", [False, True])
def test_linear_equals_the_reference_at_odd_sizes(dtype, quantization, fused):
    parts = (randn(2 * 75, 301) / 17).to(dtype).chunk(2)
    options = {"bias": randn(150) if fused else None, "gated": fused, "quantization": quantization}
    x = randn(35 if ON_GPU else 3, 301)
    extras = {"norm": RmsNorm(randn(301), 1e-5), "residual": randn(len(x), 99)[:, 7:82] / 8}
    ours, reference = TritonBackend(DEVICE), ReferenceBackend(DEVICE)

    actual, expected = (
        backend.linear(x, backend.pack(parts, **options), **(extras if fused else {}))
        for backend in (ours, reference)
    )

    assert_rows_close(actual, expected, dtype)


@every_format
def test_embedding_equals_the_reference(dtype, quantization):
    table, ids = randn(50, 40).to(dtype), torch.tensor([49, 0, 7, 7], device=DEVICE)

    actual, expected = (
        backend.embed(backend.pack([table], quantization=quantization), ids)
        for backend in (TritonBackend(DEVICE), ReferenceBackend(DEVICE))
    )

    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@every_format
def test_a_row_has_the_same_bits_in_any_batch_and_any_slice_of_columns(dtype, quantization):
    # A GPU gets sizes that reach every tile in the table.
    rows, outputs, inputs = (600, 16384, 1056) if ON_GPU else (5, 144, 160)
    backend = TritonBackend(DEVICE)
    gate, up = (randn(2 * outputs, inputs) / inputs**0.5).to(dtype).chunk(2)
    x, norm = randn(rows, inputs), RmsNorm(randn(inputs), 1e-5)

    def run(num_rows, columns):
        weight = backend.pack([gate[columns], up[columns]], gated=True, quantization=quantization)
        return backend.linear(x[-num_rows:], weight, norm=norm)

    whole = run(rows, slice(None))
    for columns in (slice(None), slice(16, 16 + outputs // 8), slice(5, 53)):
        for num_rows in (1, 5, 17, 40, 100, 200, rows) if ON_GPU else (2,):
            assert torch.equal(run(num_rows, columns), whole[-num_rows:, columns]), num_rows


def both_backends(parts, run, **options):
    backends = TritonBackend(DEVICE), ReferenceBackend(DEVICE)
    return [run(backend, backend.pack(parts, **options)) for backend in backends]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] != "Q"] + ["Q4_K"])
def test_a_stored_matrix_equals_the_reference_and_keeps_its_size(kind):
    inputs = 256 if kind == "Q4_K" else 301
    dtype = torch.float16 if "zeros" in kind else torch.bfloat16
    stored = replace(random_stored(kind, 75, inputs), dtype=dtype)
    x, norm = randn(600 if ON_GPU else 3, inputs), RmsNorm(randn(inputs), 1e-5)
    ids, backend = torch.tensor([74, 0, 74], device=DEVICE), TritonBackend(DEVICE)

    actual, expected = both_backends([stored], lambda b, weight: b.linear(x, weight, norm=norm))
    rows = both_backends([stored], lambda b, weight: b.embed(weight, ids))

    assert_rows_close(actual, expected, dtype)
    part = backend.linear(x[-2:], backend.pack([stored[5:53]]), norm=norm)
    assert torch.equal(part, actual[-2:, 5:53])
    assert torch.equal(rows[0], rows[1].to(dtype).float() if kind == "Q4_K" else rows[1])
    if kind != "Q4_K":
        wide = random_stored(kind, 256, 1024)
        assert backend.pack([wide]).nbytes < 1.05 * wide.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_every_code_is_multiplied_as_its_exact_number(kind, dtype):
    codes, scales = torch.arange(256, dtype=torch.uint8).view(8, 32), torch.full((8, 1), 0.25)
    if kind == "fp8":
        finite = codes.masked_fill(codes % 128 == 127, 0)
        stored = Float8(32, finite.view(torch.float8_e4m3fn), scales, dtype=dtype)
    else:
        bits, levels = (4, pack_nibbles(codes % 16)) if kind == "int4" else (8, codes)
        zeros = torch.tensor([[255, 0, 1, 127, 128, 200, 9, 0]]).T.byte() & 2**bits - 1
        stored = GroupedInts(bits, 32, 32, levels, scales, zeros, dtype=dtype)
    weight = weights.pack([stored.to(DEVICE)])

    found = linear.linear(torch.eye(32, device=DEVICE), weight, None, None)

    assert torch.equal(found.T.cpu(), stored.dequantize())


def test_groups_that_cross_the_edges_of_tiles_equal_the_reference():
    stored = random_stored("int4-32", 20, 320)
    stored, x = replace(stored, group_size=48, scales=stored.scales[:, :7]), randn(2, 320)

    assert_rows_close(*both_backends([stored], lambda b, w: b.linear(x, w)), torch.bfloat16)


def test_parts_of_different_forms_make_one_layer():
    parts = [random_stored("int4-64-zeros-order", 9, 128, seed) for seed in (0, 1)]
    parts = [replace(part, dtype=torch.float16) for part in parts] + [randn(4, 128).half()]
    x, residual, ids = randn(2, 128), randn(2, 22), torch.tensor([21, 0, 8, 9, 17, 18]).to(DEVICE)

    stacked = both_backends(parts, lambda b, w: b.linear(x, w, residual=residual), bias=randn(22))
    gated = both_backends(parts[:2], lambda b, w: b.linear(x, w), gated=True)

    assert_rows_close(*stacked, torch.float16)
    assert_rows_close(*gated, torch.float16)
    assert torch.equal(*both_backends(parts, lambda b, w: b.embed(w, ids)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gated_layers_result_gives_the_next_layer_the_bits_of_a_copy(dtype):
    backend, norm = TritonBackend(DEVICE), RmsNorm(randn(64), 1e-5)
    gate_up = backend.pack(randn(128, 32).bfloat16().chunk(2), gated=True)
    down, inner = backend.pack([randn(8, 64).to(dtype)]), backend.linear(randn(2, 32), gate_up)

    assert operand(inner, torch.bfloat16) is rounded_copy(inner)
    for options in ({}, {"norm": norm}):
        assert torch.equal(*(backend.linear(x, down, **options) for x in (inner, inner.clone())))


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_layer_that_is_written_in_place_equals_a_fresh_one(quantization):
    recipe = Recipe(((6, 72), (6, 72), (6,), (6,)), torch.bfloat16, True, quantization)
    backend, (old, new) = TritonBackend(DEVICE), ([randn(*s) for s in recipe.shapes] for _ in "ab")
    weight = recipe.pack(backend, old)
    memory = backend.memory_of(weight)

    for given in ([None, new[1], new[2], None], new):
        Repacker().write(backend, weight, recipe, given)

        whole = [kept if piece is None else piece for kept, piece in zip(old, given, strict=True)]
        fresh = backend.memory_of(recipe.pack(backend, whole))
        torch.testing.assert_close(memory, fresh, atol=0, rtol=0)
    assert len(memory) == (3 if quantization else 2)


def test_a_nan_row_stays_in_its_row():
    backend = TritonBackend(DEVICE)
    weight, x = backend.pack([randn(48, 64).bfloat16()]), randn(3, 64)
    clean = backend.linear(x, weight)
    x[1] = torch.nan

    assert torch.equal(backend.linear(x, weight)[::2], clean[::2])


@pytest.mark.parametrize("fault", ["wrong answer", "no compiler"])
def test_a_broken_kernel_warns_and_gives_way_to_the_reference(monkeypatch, fault):
    def broken(x, weight, norm, residual):
        if fault == "no compiler":
            raise RuntimeError("ptxas failed")
        return residual

    monkeypatch.setattr(linear, "linear", broken)
    monkeypatch.setattr(triton_backend, "_verdicts", {})
    backend, matrix, x = TritonBackend(DEVICE), randn(8, 32), randn(2, 32)

    with pytest.warns(RuntimeWarning, match="matmul failed the first-use check"):
        weight = backend.pack([matrix])

    torch.testing.assert_close(backend.linear(x, weight), x @ matrix.T)
    assert backend.name == "triton and reference"
