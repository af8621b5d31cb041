import pytest
import torch

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch, RmsNorm
from specstep.ops.cpu import CpuBackend
from support.cpu_paths import NATIVE_PATHS, threads

HIDDEN = 64


def make_layers(backend, quantization=None):
    """Builds the same three layers, with an empty cache, on every call."""
    torch.manual_seed(1)
    spec = AttentionSpec((0, 0, 1, 1), 16, 0.25, torch.rand(200, 16))

    def weight(*outputs, inputs=HIDDEN):
        parts = [torch.randn(count, inputs) / inputs**0.5 for count in outputs]
        return backend.pack(parts, gated=len(parts) == 2, quantization=quantization)

    norm = RmsNorm(torch.rand(HIDDEN), 1e-5)
    weights = [
        (weight(128), weight(HIDDEN), weight(100, 100), weight(HIDDEN, inputs=100))
        for _ in range(3)
    ]
    caches = [KvPages(*torch.empty(2, 13, 2, 16 * 16), 16) for _ in weights]

    def layers(x, batch):
        for (qkv, output, gate_up, down), cache in zip(weights, caches, strict=True):
            attended = backend.attention(backend.linear(x, qkv, norm=norm), cache, batch, spec)
            x = backend.linear(attended, output, residual=x)
            x = backend.linear(backend.linear(x, gate_up, norm=norm), down, residual=x)
        return x

    return layers


def batch_of(start, end):
    positions = torch.arange(start, end).int()
    table = torch.arange(13).int().unsqueeze(0)
    return RaggedBatch(positions, torch.tensor([0, end - start]).int(), table, end - start)


@pytest.mark.parametrize("path", NATIVE_PATHS)
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_a_replay_has_the_bits_of_the_separate_calls(path, quantization, thread_count):
    backend = CpuBackend(path)
    layers = make_layers(backend, quantization)
    # The replay alone keeps its weights and cache alive.
    replay = backend.record(make_layers(backend, quantization), HIDDEN)
    for start, end in ((0, 2), (2, 160), (160, 161), (161, 166)):
        x, batch = torch.randn(end - start, HIDDEN), batch_of(start, end)
        before = x.clone()
        with threads(thread_count):
            found = replay(x, batch)
        assert torch.equal(x, before)
        assert torch.equal(found, layers(x, batch))


def test_a_replay_checks_its_arguments():
    backend = CpuBackend()
    replay = backend.record(make_layers(backend), HIDDEN)
    with pytest.raises(ValueError, match="x must be"):
        replay(torch.ones(3, HIDDEN), batch_of(0, 2))
    with pytest.raises(ValueError, match="rotary table"):
        replay(torch.ones(2, HIDDEN), batch_of(199, 201))


def test_other_operations_cannot_be_recorded():
    backend = CpuBackend()
    layers = make_layers(backend)
    with pytest.raises(ValueError, match="only chain"):
        backend.record(lambda x, batch: layers(x * 2, batch), HIDDEN)
    with pytest.raises(ValueError, match="must return"):
        backend.record(lambda x, batch: layers(x, batch) * 2, HIDDEN)
