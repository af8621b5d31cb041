import errno

import psutil
import pytest
import torch
from scipy.linalg import hadamard
from torch.testing import assert_close

from specstep.core.errors import SpecstepError
from specstep.ops import native
from specstep.ops.backend import RmsNorm
from specstep.ops.cpu import CpuBackend
from specstep.ops.reference import ReferenceBackend, quantize_int8
from support.checkpoints import tiny_checkpoint
from support.cpu_paths import NATIVE_PATHS, X86_PATHS, threads
from support.native import fresh_logits, native_engine, random_tokens
from support.opt_in_paths import use_modelled_library

FORMATS = [
    (torch.bfloat16, None),
    (torch.float16, None),
    (torch.float32, None),
    (torch.bfloat16, "int8"),
]
every_format = pytest.mark.parametrize(("dtype", "quantization"), FORMATS)
gated_or_not = pytest.mark.parametrize("gated", [False, True])
opt_in_paths = pytest.mark.parametrize("backend", native.OPT_IN_PATHS, indirect=True)


@pytest.fixture(params=[*NATIVE_PATHS, *native.OPT_IN_PATHS])
def backend(request, monkeypatch):
    """Each path, on the processor's own instructions if it has them."""
    if request.param not in native.available_paths():
        use_modelled_library(monkeypatch, request.getfixturevalue("modelled_library"))
    return CpuBackend(request.param)


class Layer:
    """A random layer with every option on."""

    def __init__(self, outputs, inputs, dtype, quantization, gated, rows):
        self.parts = (torch.randn(1 + gated, outputs, inputs) / inputs**0.5).to(dtype)
        self.bias = torch.randn(1 + gated, outputs)
        self.options = {"gated": gated, "quantization": quantization}
        self.norm = RmsNorm(torch.rand(inputs) + 0.5, 1e-5)
        self.x, self.residual = torch.randn(rows, inputs), torch.randn(rows, outputs)

    def run(self, backend, rows=slice(None), columns=slice(None)):
        bias = self.bias[:, columns].flatten()
        weight = backend.pack(list(self.parts[:, columns]), bias=bias, **self.options)
        residual = self.residual[rows, columns]
        return backend.linear(self.x[rows], weight, norm=self.norm, residual=residual)


@every_format
@gated_or_not
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (3, 10, 4), (15, 33, 10), (150, 70, 100)]
)
def test_matches_the_reference(backend, dtype, quantization, gated, rows, outputs, inputs):
    layer = Layer(outputs, inputs, dtype, quantization, gated, rows)
    # For int8, the reference neither rotates its weights nor rounds its activations.
    rounds = dtype == torch.bfloat16 and backend.path in native.OPT_IN_PATHS
    tolerance = 0.15 if quantization else 0.03 if rounds else 1e-5
    assert_close(layer.run(backend), layer.run(ReferenceBackend()), atol=tolerance, rtol=tolerance)


@every_format
@pytest.mark.parametrize("rows", [1, 37])
def test_planes_give_the_same_bits_apart_or_interleaved(
    backend, dtype, quantization, rows, monkeypatch
):
    layer = Layer(300, 1100, dtype, quantization, gated=True, rows=rows)

    def results(one_stream):
        monkeypatch.setattr(native, "prefers_one_stream", lambda: one_stream)
        table = backend.pack([layer.parts[0]], quantization=quantization)
        return table.nbytes, layer.run(backend), backend.embed(table, torch.arange(300))

    (padded_bytes, *apart), (dense_bytes, *interleaved) = results(False), results(True)
    assert dense_bytes < padded_bytes
    assert all(map(torch.equal, apart, interleaved))


@every_format
def test_stacks_strided_parts_without_options(backend, dtype, quantization):
    wide = torch.randn(60, 80).to(dtype)
    parts = [wide[:7, :40], wide[:0, :40], wide[10:60:2, 40:], wide[:40, :3].T]
    weight = backend.pack(parts, quantization=quantization)
    stored = backend.embed(weight, torch.arange(35))
    assert_close(backend.linear(torch.eye(40), weight), stored.T, atol=1e-5, rtol=1e-5)
    assert_close(stored, torch.cat(parts).float(), rtol=0, atol=0.03 if quantization else 0)


def test_parts_of_mixed_dtypes_keep_their_values(backend):
    parts = [torch.randn(3, 9).half(), torch.randn(2, 9).bfloat16()]
    assert torch.equal(backend.embed(backend.pack(parts), torch.arange(5)), torch.cat(parts))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widens_every_16_bit_value_exactly(backend, dtype):
    matrix = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    found = backend.embed(backend.pack([matrix]), torch.arange(256))
    assert_close(found, matrix.float(), rtol=0, atol=0, equal_nan=True)


def test_the_gate_is_accurate_over_its_whole_range(backend):
    gates = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e30, 1e30])]).unsqueeze(1)
    weight = backend.pack([gates, torch.ones_like(gates)], gated=True)
    expected = torch.nn.functional.silu(gates.double()).float().T
    assert_close(backend.linear(torch.ones(1, 1), weight), expected, rtol=5e-7, atol=1e-25)


@every_format
def test_a_row_has_the_same_bits_in_any_batch(backend, dtype, quantization):
    # Wide enough that the whole batch goes in chunks of rows and blocks of inputs.
    layer = Layer(40, 4200, dtype, quantization, gated=False, rows=270)
    whole = layer.run(backend)
    for count in (*range(1, 18), 29, 33):
        rows = slice(count, 2 * count)
        assert torch.equal(layer.run(backend, rows=rows), whole[rows])


@every_format
@gated_or_not
def test_a_column_has_the_same_bits_in_any_slice_and_on_any_threads(
    backend, dtype, quantization, gated
):
    layer = Layer(1100, 70, dtype, quantization, gated, rows=5)
    whole = layer.run(backend)
    for columns in (slice(0, 1), slice(3, 50), slice(517, 1100), slice(9, 9)):
        assert torch.equal(layer.run(backend, columns=columns), whole[:, columns])
    for count in (1, 3):
        with threads(count):
            assert torch.equal(layer.run(backend), whole)


@every_format
@pytest.mark.parametrize("path", X86_PATHS[1:])
def test_the_x86_paths_give_the_same_bits(path, dtype, quantization):
    layer = Layer(50, 203, dtype, quantization, gated=True, rows=9)
    assert torch.equal(layer.run(CpuBackend(path)), layer.run(CpuBackend(X86_PATHS[0])))


@every_format
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_shows_and_harms_no_other(backend, dtype, quantization, poison):
    weight = backend.pack([torch.randn(20, 50).to(dtype)], quantization=quantization)
    x = torch.randn(3, 50)
    clean = backend.linear(x, weight)
    x[1, 40] = poison
    found = backend.linear(x, weight)
    assert not found[1].isfinite().any()
    assert torch.equal(found[::2], clean[::2])


def rotate(matrix):
    """Multiplies each 64 columns by the Hadamard matrix. Twice over, that is a factor of 64."""
    return (matrix.unflatten(1, (-1, 64)) @ torch.from_numpy(hadamard(64)).float()).flatten(1)


def test_int8_weights_are_the_references_rounding_of_rotated_groups(backend):
    matrix = torch.randn(64, 320) * torch.logspace(-9, 3, 64).unsqueeze(1)
    matrix[0] = 0
    stored = backend.embed(backend.pack([matrix], quantization="int8"), torch.arange(64))
    levels, scales = quantize_int8(rotate(matrix) / 64, group=64)
    misses = (rotate(stored) / 64).view_as(levels) / scales - levels
    # A weight, or a choice of scales, that ties within rounding may go either way.
    assert (misses.abs() > 0.01).float().mean() < 0.01
    assert not stored[0].any()


def test_int8_is_exact_for_activations_that_need_no_rounding(backend):
    levels = torch.randint(-127, 128, (20, 4, 64)).float()
    levels[..., 7] = 127
    x = rotate((levels * torch.tensor([[1.0], [0.25], [0.0], [-2.0]])).flatten(1)) / 64
    weight = backend.pack([torch.randn(45, 256)], quantization="int8")
    expected = x.double() @ backend.embed(weight, torch.arange(45)).double().T
    assert_close(backend.linear(x, weight), expected.float(), atol=1e-3, rtol=1e-6)


def test_int8_sums_do_not_saturate_at_the_extremes(backend):
    # Rotated, each of these rows is the largest level 64 times over.
    spikes = torch.tensor([[1.0], [-1.0]]) * torch.eye(1, 64)
    found = backend.linear(spikes, backend.pack([spikes], quantization="int8"))
    assert_close(found, spikes @ spikes.T)


def test_int8_errs_less_than_plain_groups_of_32_among_outliers(backend):
    def plainly_rounded(matrix):
        groups = matrix.view(-1, 32)
        step = groups.abs().amax(1, keepdim=True) / 127
        return ((groups / step).round() * step).view_as(matrix)

    matrix, x = torch.randn(64, 512), torch.randn(16, 512)
    x[:, ::50] *= 20
    found = backend.linear(x, backend.pack([matrix], quantization="int8"))
    plain = plainly_rounded(x) @ plainly_rounded(matrix).T
    assert (found - x @ matrix.T).norm() < 0.8 * (plain - x @ matrix.T).norm()


@opt_in_paths
def test_an_opt_in_path_only_rounds_the_activations_to_nearest(backend):
    matrix, x = torch.randn(70, 203).bfloat16(), torch.randn(37, 203)
    x[:, 0] = 1 + torch.arange(37) / 256  # Every other one is a tie.
    rounded = x.bfloat16().double()
    if backend.path == "amx":  # It adds what is left, rounded again.
        rounded += (x - rounded).bfloat16()
    expected = rounded @ matrix.double().T
    assert_close(backend.linear(x, backend.pack([matrix])), expected.float(), atol=3e-5, rtol=0)


@opt_in_paths
@pytest.mark.parametrize(("dtype", "quantization"), FORMATS[1:])
def test_an_opt_in_path_keeps_the_bits_of_other_weights(backend, dtype, quantization):
    layer = Layer(50, 203, dtype, quantization, gated=True, rows=37)
    assert torch.equal(layer.run(backend), layer.run(CpuBackend("avx2")))


@opt_in_paths
def test_a_model_rounds_only_when_asked_and_alike_in_any_pass(backend, monkeypatch, tmp_path):
    model, tokens = tiny_checkpoint(tmp_path, dtype=torch.bfloat16), random_tokens(40)
    monkeypatch.delenv(native.PATH_VARIABLE, raising=False)
    default = native_engine(model)
    monkeypatch.setenv(native.PATH_VARIABLE, backend.path)
    engine = native_engine(model)
    assert (default.kernels, engine.kernels) == ("cpu-x86", f"cpu-{backend.path}")
    whole = fresh_logits(engine, tokens)
    least, most = (0, 0.01) if backend.path == "amx" else (1e-3, 0.3)
    assert least < (whole - fresh_logits(default, tokens)).abs().max() < most
    for count in (1, 5, 17):
        assert torch.equal(fresh_logits(engine, tokens[:count]), whole[:count])


@pytest.mark.parametrize("path", native.OPT_IN_PATHS)
def test_the_software_model_gives_the_processors_bits(path, modelled_library, monkeypatch):
    if path not in native.available_paths():
        pytest.skip(f"this processor cannot run {path}")
    layer = Layer(50, 203, torch.bfloat16, None, gated=True, rows=37)
    real = layer.run(CpuBackend(path))
    use_modelled_library(monkeypatch, modelled_library)
    assert torch.equal(layer.run(CpuBackend(path)), real)


def test_amx_leaves_no_thread_configured(modelled_library, monkeypatch):
    use_modelled_library(monkeypatch, modelled_library)
    with threads(3):
        before = modelled_library.amx_configured_threads()
        Layer(200, 70, torch.bfloat16, None, gated=False, rows=33).run(CpuBackend("amx"))
    assert modelled_library.amx_configured_threads() <= before


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("backend", ["amx"], indirect=True)
def test_amx_takes_turns_with_another_librarys_registers(backend, quantization):
    layer, square = Layer(200, 70, torch.bfloat16, quantization, False, 20), torch.randn(64, 64)
    # On a processor with AMX, PyTorch's own product sets them.
    disturb = getattr(backend._library, "amx_configure_otherwise", lambda threads: None)
    with threads(3):
        ours, theirs = layer.run(backend), square.bfloat16() @ square.bfloat16()
        for _ in range(2):
            disturb(3)
            assert torch.equal(layer.run(backend), ours)
            assert torch.equal(square.bfloat16() @ square.bfloat16(), theirs)


@pytest.mark.parametrize(
    ("error", "cause"),
    [(errno.ENOSPC, "signal stack is too small"), (errno.EPERM, "not permitted")],
)
def test_a_refusal_of_amx_names_its_cause(modelled_library, monkeypatch, error, cause):
    use_modelled_library(monkeypatch, modelled_library)
    monkeypatch.setattr(modelled_library, "allow_amx", lambda: error)
    with pytest.raises(SpecstepError, match=f"refuses .* AMX: .*{cause}"):
        CpuBackend("amx")


def test_no_rows_give_no_rows(backend):
    weight = backend.pack([torch.randn(5, 4)])
    assert backend.linear(torch.empty(0, 4), weight).shape == (0, 5)
    assert backend.embed(weight, torch.arange(0)).shape == (0, 4)


def test_a_dropped_weight_frees_its_memory_and_spares_its_neighbours():
    backend, small = CpuBackend(), torch.randn(5, 4)
    before = backend.pack([small])
    large = backend.pack([torch.ones(1, 4096).expand(4096, 4096)])
    after = backend.pack([small])
    nbytes, resident = large.nbytes, psutil.Process().memory_info().rss
    assert nbytes == pytest.approx(4 * 4096**2, rel=0.01)
    del large
    assert resident - psutil.Process().memory_info().rss > 0.9 * nbytes
    for weight in (before, after):
        assert torch.equal(backend.embed(weight, torch.arange(5)), small)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, w: b.linear(torch.ones(2, 5), w), r"x must be a \[any, 4\]"),
        (lambda b, w: b.linear(torch.ones(4), w), "x must be"),
        (lambda b, w: b.linear(torch.ones(2, 4).double(), w), "not .* torch.float64"),
        (lambda b, w: b.linear(torch.ones(2, 4, device="meta"), w), "on meta"),
        (lambda b, w: b.linear(torch.ones(2, 4), w, residual=torch.ones(1, 3)), "residual"),
        (lambda b, w: b.linear(torch.ones(2, 4), w, norm=RmsNorm(torch.ones(3), 0)), "norm of 3"),
        (lambda b, w: b.linear(torch.ones(2, 4), torch.ones(3, 4)), "another backend"),
        (lambda b, w: b.embed(w, torch.tensor([3])), "between 0 and 2"),
        (lambda b, w: b.embed(w, torch.tensor([-1])), "between 0 and 2"),
        (lambda b, w: b.embed(w, torch.tensor([1]).int()), "token_ids"),
        (lambda b, w: b.pack([]), "same inputs"),
        (lambda b, w: b.pack([torch.ones(2, 3), torch.ones(2, 4)]), "same inputs"),
        (lambda b, w: b.pack([torch.ones(2, 3)], gated=True), "two parts"),
        (lambda b, w: b.pack([torch.ones(2, 3).int()]), "not torch.int32"),
        (lambda b, w: b.pack([torch.ones(2, 3)], bias=torch.ones(3)), "bias"),
        (lambda b, w: b.pack([torch.ones(2, 3)], quantization="int3"), "int3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    backend = CpuBackend()
    with pytest.raises(ValueError, match=message):
        call(backend, backend.pack([torch.ones(3, 4)]))
