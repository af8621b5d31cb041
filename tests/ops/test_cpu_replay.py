import pytest
import torch

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch, RmsNorm
from specstep.ops.cpu import CpuBackend
from support.checkpoints import tiny_checkpoint
from support.cpu_paths import NATIVE_PATHS, threads
from support.native import native_engine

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

    def layers(x, batch, wanted):
        for (qkv, output, gate_up, down), cache in zip(weights, caches, strict=True):
            attended = backend.attention(backend.linear(x, qkv, norm=norm), cache, batch, spec)
            if cache is caches[-1]:
                x, attended = backend.select_rows(x, wanted), backend.select_rows(attended, wanted)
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
    passes = (0, 2, []), (2, 160, [157, 3]), (160, 161, [0, 0, 0]), (161, 166, range(5))
    for start, end, rows in passes:
        x, batch = torch.randn(end - start, HIDDEN), batch_of(start, end)
        before, wanted = x.clone(), torch.tensor(rows, dtype=torch.int64)
        with threads(thread_count):
            found = replay(x, batch, wanted)
        assert torch.equal(x, before)
        assert torch.equal(found, layers(x, batch, wanted))


def test_a_replay_checks_its_arguments():
    backend = CpuBackend()
    replay = backend.record(make_layers(backend), HIDDEN)
    with pytest.raises(ValueError, match="x must be"):
        replay(torch.ones(3, HIDDEN), batch_of(0, 2), torch.tensor([0]))
    with pytest.raises(ValueError, match="rotary table"):
        replay(torch.ones(2, HIDDEN), batch_of(199, 201), torch.tensor([0]))
    for row in (-1, 2):
        with pytest.raises(ValueError, match="wanted row lies outside"):
            replay(torch.ones(2, HIDDEN), batch_of(0, 2), torch.tensor([row]))


def test_other_operations_cannot_be_recorded():
    backend = CpuBackend()
    layers = make_layers(backend)
    select = backend.select_rows
    for message, function in {
        "only chain": lambda x, batch, wanted: layers(x * 2, batch, wanted),
        "must return": lambda x, batch, wanted: layers(x, batch, wanted) * 2,
        "only select": lambda x, batch, wanted: layers(x, batch, wanted + 1),
        "cannot mix": lambda x, batch, wanted: layers(select(x, wanted), batch, wanted),
    }.items():
        with pytest.raises(ValueError, match=message):
            backend.record(function, HIDDEN)


@pytest.mark.parametrize("rows", [[], [4], [1, 2, 3]])
def test_a_decoders_single_replay_has_the_bits_of_its_two_calls(rows, tmp_path):
    decoder = native_engine(tiny_checkpoint(tmp_path)).decoder
    arguments = torch.arange(5), batch_of(0, 5), torch.tensor(rows, dtype=torch.int64)
    expected = decoder.logits(decoder.hidden_states(*arguments))
    assert len(expected) == len(rows) and torch.equal(decoder.forward(*arguments), expected)
