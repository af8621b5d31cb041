"""The C++ kernels for stored formats, against each format's own dequantised weights."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from specstep.ops import native
from specstep.ops.backend import RmsNorm
from specstep.ops.cpu import CpuBackend
from specstep.ops.formats import GGUF_BLOCKS, Float8, dense, round_to_ints
from specstep.ops.reference import ReferenceBackend
from support.cpu_paths import NATIVE_PATHS, X86_PATHS, threads
from support.formats import KINDS, random_stored
from support.opt_in_paths import use_modelled_library

every_kind = pytest.mark.parametrize("kind", KINDS)
gated_or_not = pytest.mark.parametrize("gated", [False, True])


@pytest.fixture(params=NATIVE_PATHS)
def backend(request):
    return CpuBackend(request.param)


def awkward_width(kind):
    return 3 * GGUF_BLOCKS[kind][0] if kind in GGUF_BLOCKS else 299


def stored(backend, *parts, **options):
    return backend.embed(backend.pack(parts, **options), torch.arange(sum(map(len, parts))))


class Layer:
    """Two parts, stacked or gated, with every option on."""

    def __init__(self, parts, gated, rows):
        outputs, inputs = parts[0].shape
        self.parts, self.gated, self.bias = parts, gated, torch.randn(2, outputs)
        self.norm = RmsNorm(torch.rand(inputs) + 0.5, 1e-5)
        self.x, self.residual = torch.randn(rows, inputs), torch.randn(rows, 2 - gated, outputs)

    @classmethod
    def of(cls, kind, outputs, gated, rows):
        matrix = random_stored(kind, 2 * outputs, awkward_width(kind))
        return cls([matrix[:outputs], matrix[outputs:]], gated, rows)

    def run(self, backend, rows=slice(None), columns=slice(None)):
        parts, bias = [part[columns] for part in self.parts], self.bias[:, columns].flatten()
        weight = backend.pack(parts, bias=bias, gated=self.gated)
        residual = self.residual[rows, :, columns]
        out = backend.linear(self.x[rows], weight, norm=self.norm, residual=residual.flatten(1))
        return out.view_as(residual)


@every_kind
@pytest.mark.parametrize("one_stream", [False, True])
def test_holds_the_formats_own_numbers(backend, kind, one_stream, monkeypatch):
    monkeypatch.setattr(native, "prefers_one_stream", lambda: one_stream)
    matrix = random_stored(kind, 70, awkward_width(kind))
    assert_close(stored(backend, matrix[:3], matrix[3:]), dense(matrix), atol=0, rtol=1e-6)


@every_kind
def test_takes_the_formats_own_size(kind):
    matrix = random_stored(kind, 512, 2048)
    assert CpuBackend().pack([matrix]).nbytes < 1.06 * matrix.nbytes
    if native.prefers_one_stream():  # Planes that lie apart are padded to pages.
        assert CpuBackend().pack([matrix]).nbytes <= matrix.nbytes


@every_kind
def test_is_exact_for_activations_that_need_no_rounding(backend, kind):
    matrix = random_stored(kind, 37, 512)
    levels = torch.randint(-127, 128, (5, 16, 32)).float()
    levels[0], levels[1], levels[2:, :, 7] = 127, -127, 127
    x = (levels * 2.0 ** torch.randint(-9, -4, (16, 1))).flatten(1)
    if (order := getattr(matrix, "order", None)) is not None:
        x = x[:, order.argsort()]
    expected = x.double() @ dense(matrix).double().T
    assert_close(backend.linear(x, backend.pack([matrix])), expected.float(), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_sums_do_not_saturate_at_the_extremes(backend, kind, byte):
    matrix, size = random_stored(kind, 1, 256), GGUF_BLOCKS[kind][1]
    matrix.blocks.view(-1, size)[:, slice(192) if kind == "Q6_K" else slice(2, None)] = byte
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    assert_close(backend.linear(x, backend.pack([matrix])), x @ dense(matrix).T)


@every_kind
@gated_or_not
def test_matches_the_reference(backend, kind, gated):
    layer = Layer.of(kind, 35, gated, rows=7)
    expected = layer.run(ReferenceBackend())
    tolerance = 1e-5 if kind.startswith("fp8") else 0.015
    assert (layer.run(backend) - expected).norm() < tolerance * expected.norm()


@every_kind
def test_a_row_has_the_same_bits_in_any_batch_slice_and_threads(backend, kind):
    layer = Layer.of(kind, 50, gated=True, rows=135)
    whole = layer.run(backend)
    for rows in (slice(count, 2 * count) for count in range(1, 10)):
        assert torch.equal(layer.run(backend, rows), whole[rows])
        with threads(3):
            assert torch.equal(layer.run(backend, rows, slice(9, 44)), whole[rows, :, 9:44])
    assert layer.run(backend, columns=slice(0)).shape == (135, 1, 0)
    assert layer.run(backend, slice(0)).shape == (0, 1, 50)


@every_kind
@pytest.mark.parametrize("path", X86_PATHS[1:])
def test_the_x86_paths_give_the_same_bits(path, kind):
    layer = Layer.of(kind, 40, gated=True, rows=3)
    assert torch.equal(layer.run(CpuBackend(path)), layer.run(CpuBackend(X86_PATHS[0])))


@every_kind
def test_the_modelled_vnni_path_gives_them_too(modelled_library, kind, monkeypatch):
    layer = Layer.of(kind, 40, gated=False, rows=17)
    expected, weights = layer.run(CpuBackend("avx2")), stored(CpuBackend("avx2"), *layer.parts)
    use_modelled_library(monkeypatch, modelled_library)
    backend = CpuBackend("avx512_vnni")
    assert torch.equal(stored(backend, *layer.parts), weights)
    for rows in (*range(1, 9), 17):
        assert torch.equal(layer.run(backend, slice(rows)), expected[:rows])


@gated_or_not
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), (None, "Q8_0"), ("int4-64-zeros-order",) * 2])
def test_parts_of_different_formats_have_the_bits_of_each_alone(backend, kinds, gated, rows):
    parts = [
        random_stored(kind, 45, 256, seed) if kind else torch.randn(45, 256).half()
        for seed, kind in enumerate(kinds)
    ]
    layer = Layer(parts, gated, rows)
    first, second = (
        backend.linear(layer.x, backend.pack([part], bias=bias), norm=layer.norm)
        for part, bias in zip(parts, layer.bias, strict=True)
    )
    with threads(3):
        found = layer.run(backend)
    if gated:
        assert_close(found, (functional.silu(first) * second).unsqueeze(1) + layer.residual)
    else:
        assert torch.equal(found, torch.stack((first, second), 1) + layer.residual)
    assert_close(stored(backend, *parts), torch.cat([dense(part).float() for part in parts]))


@pytest.mark.parametrize("kind", ["int4-64-zeros-order", "int8-128-zeros", "fp8-128"])
@pytest.mark.parametrize(
    ("group_size", "dtype"), [(7, torch.float32), (48, torch.bfloat16), (999, torch.float32)]
)
def test_groups_of_any_size_with_scales_of_any_type(backend, kind, group_size, dtype):
    matrix, shape = random_stored(kind, 20, 100), (20, -(-100 // group_size))
    changes = {"group_size": group_size, "scales": torch.randn(shape)}
    if not isinstance(matrix, Float8):
        changes |= {"scales": changes["scales"].to(dtype)}
        changes |= {"zeros": torch.randint(2**matrix.bits, shape, dtype=torch.uint8)}
    matrix = replace(matrix, **changes)
    assert_close(stored(backend, matrix), dense(matrix), atol=1e-4, rtol=1e-5)
    found = backend.linear(torch.eye(100), backend.pack([matrix]))
    assert_close(found, dense(matrix).T, atol=1e-4, rtol=1e-5)


def test_widens_every_fp8_value(backend):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(256, 1)
    found = stored(backend, Float8(1, values, torch.ones(256, 1)))
    assert_close(found, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bits", [4, 5])
def test_a_few_bits_are_the_references_rounding(backend, dtype, bits):
    matrix = (torch.randn(70, 203) * torch.logspace(-3, 2, 70).unsqueeze(1)).to(dtype)
    matrix[0], matrix[1, 0] = 0, torch.nan
    found = stored(backend, matrix, quantization=f"int{bits}")
    # A choice of scales that ties within rounding may go either way.
    assert (found != dense(round_to_ints(matrix, bits)))[2:].float().mean() < 0.005
    assert not found[0].any() and found[1, 0].isnan()
    assert ((found - matrix).norm(dim=1) < 1.9 / 2**bits * matrix.float().norm(dim=1))[2:].all()


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "fp8-row"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_shows_and_harms_no_other(backend, kind, poison):
    weight, x = backend.pack([random_stored(kind, 20, 256)]), torch.randn(3, 256)
    clean = backend.linear(x, weight)
    x[1, 40] = poison
    found = backend.linear(x, weight)
    assert not found[1].isfinite().any()
    assert torch.equal(found[::2], clean[::2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": torch.full((128,), 128, dtype=torch.int32)}, "permutation"),
        ({"scales": torch.ones(4, 1)}, r"scales must be a \[4, 2\]"),
        ({"scales": torch.ones(4, 2).double()}, "scales must be float32"),
        ({"zeros": torch.ones(3, 2, dtype=torch.uint8)}, "zeros must be"),
        ({"bits": 8}, r"levels must be a \[4, 128\]"),
        ({"group_size": 0}, "group_size"),
    ],
)
def test_tensors_that_do_not_fit_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend().pack([replace(random_stored("int4-64-zeros-order", 4, 128), **change)])
