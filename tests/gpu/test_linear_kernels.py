import pytest
import torch

pytest.importorskip("triton")

from specstep.ops.backend import RmsNorm
from specstep.ops.gpu import backend as triton_backend
from specstep.ops.gpu import linear
from specstep.ops.gpu.backend import TritonBackend, assert_rows_close
from specstep.ops.reference import ReferenceBackend
from support.triton_device import DEVICE, ON_GPU, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error::RuntimeWarning")]

FORMATS = {
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "float32": (torch.float32, None),
    "int8": (torch.bfloat16, "int8"),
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

    torch.testing.assert_close(actual, expected, atol=0, rtol=2**-8 if quantization else 0)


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
