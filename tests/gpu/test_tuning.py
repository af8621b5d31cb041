import pytest
import torch

pytest.importorskip("triton")

from specstep.ops.gpu import linear, tiles, tuning, weights
from specstep.ops.gpu.backend import TritonBackend
from support.triton_device import DEVICE, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture
def weight(monkeypatch):
    """Is all zeros, so that its own products agree under any tile."""
    monkeypatch.setattr(tuning, "_LEAST_BYTES", 0)
    weight = weights.pack([torch.zeros(48, 32, dtype=torch.bfloat16, device=DEVICE)])
    yield weight
    del tiles.tuned[tiles.shape_of(weight)]


@pytest.mark.parametrize(
    ("times", "rounds_otherwise", "columns"),
    [({32: 0.8, 16: 0.5}, None, 16), ({32: 0.8, 16: 0.5}, 16, 32), ({16: 0.99}, None, None)],
    ids=["fastest", "fastest with the same bits", "within the noise"],
)
def test_a_rival_needs_less_time_and_the_same_bits(
    weight, monkeypatch, times, rounds_otherwise, columns
):
    launched = []

    def launch(kernel, grid, *arguments, tile_columns, **options):
        launched.append(tile_columns)
        arguments[5].fill_(arguments[1].any() and tile_columns == rounds_otherwise)

    monkeypatch.setattr(linear, "launch", launch)
    monkeypatch.setattr(tuning, "_stopwatch", lambda _: (132, lambda t: times.get(t.columns, 1)))

    tuning.tune(weight)
    for rows in (tiles.FEW_ROWS, tiles.FEW_ROWS + 1):
        linear.linear(torch.ones(rows, 32, device=DEVICE), weight, None, None)

    assert launched[-2:] == [columns or launched[0], launched[0]]


def test_a_trial_that_fails_warns_once_and_keeps_the_table(weight, monkeypatch):
    def stopwatch(weight):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(tuning, "_stopwatch", stopwatch)

    with pytest.warns(RuntimeWarning, match="48 by 32 matrix.*no room"):
        tuning.tune(weight)
    tuning.tune(weight)

    assert not linear.linear(torch.ones(1, 32, device=DEVICE), weight, None, None).any()


def test_narrow_tiles_equal_the_tables():
    weight = weights.pack(torch.randn(2, 12, 300).half().to(DEVICE).unbind(), gated=True)
    x = linear.operand(torch.randn(2, 300).to(DEVICE), torch.float16)
    rivals = tiles.narrower_tiles(tiles.choose_tile(1, 24, weight.form, 90), 24, 132)

    found = [linear.product(x, weight, None, tile) for tile in rivals]

    torch.testing.assert_close(found, [linear.product(x, weight, None)] * 2, atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_timed_tile_keeps_the_bits_of_a_large_batch(quantization):
    backend, x = TritonBackend(DEVICE), torch.randn(200, 2048).to(DEVICE)

    weight = backend.pack([torch.randn(2048, 2048).bfloat16()], quantization=quantization)

    assert tiles.shape_of(weight) in tiles.tuned
    assert torch.equal(backend.linear(x[:5], weight), backend.linear(x, weight)[:5])
