from dataclasses import replace
from itertools import accumulate

import pytest
import torch

pytest.importorskip("triton")

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch, RmsNorm
from specstep.ops.gpu import attention
from specstep.ops.gpu import backend as triton_backend
from specstep.ops.gpu.backend import TritonBackend
from specstep.ops.gpu.trials import assert_rows_close
from specstep.ops.reference import ReferenceBackend
from support.trees import as_chain, tree_batch
from support.triton_device import DEVICE, ON_GPU, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error::RuntimeWarning")]

# Long enough for some lanes to have two blocks of keys.
MAX_LENGTH = 64 * attention.LANES + (350 if ON_GPU else 10)


def make_spec(kv_head_of=(0, 0, 1), head_dim=32, window=None, normed=False):
    angles = 6 * torch.rand(MAX_LENGTH, head_dim // 2, device=DEVICE)
    rotary = torch.cat((angles.cos(), angles.sin()), dim=1)
    norms = [RmsNorm(0.5 + torch.rand(head_dim, device=DEVICE), 1e-6) for _ in range(2 * normed)]
    return AttentionSpec(kv_head_of, head_dim, head_dim**-0.5, rotary, window, *norms)


def make_rows(spec, count):
    return torch.randn(count, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim).to(DEVICE)


class Layer:
    """A cache full of NaN, with shuffled pages for three sequences."""

    def __init__(self, spec, dtype, page_size=16, backend=None):
        self.spec, self.backend = spec, backend or TritonBackend(DEVICE)
        pages = 3 * -(-MAX_LENGTH // page_size)
        shape = (2, 1 + pages, spec.num_kv_heads, page_size * spec.head_dim)
        self.memory = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
        self.cache = KvPages(*self.memory, page_size)
        self.table = (1 + torch.randperm(pages)).view(3, -1).int().to(DEVICE)

    def run(self, *chunks, padding=0):
        """Runs `(first position, rows)` for each sequence, and returns each one's output."""
        counts = [len(rows) for _, rows in chunks]
        positions = [start + row for start, rows in chunks for row in range(len(rows))]
        batch = RaggedBatch(
            torch.tensor(positions + [0] * padding, dtype=torch.int32, device=DEVICE),
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=DEVICE),
            self.table[: len(chunks)],
            max(counts),
        )
        qkv = torch.cat([*(rows for _, rows in chunks), make_rows(self.spec, padding)])
        return self.backend.attention(qkv, self.cache, batch, self.spec)[: sum(counts)].split(
            counts
        )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"kv_head_of": (0, 0, 0, 0), "head_dim": 128}),
        (torch.float16, {"head_dim": 24, "normed": True}),
        (torch.float32, {"head_dim": 8, "window": 20}),
    ],
    ids=["grouped", "normed odd heads", "window"],
)
def test_ragged_passes_equal_the_reference(dtype, options):
    spec = make_spec(**options)
    ours, theirs = Layer(spec, dtype), Layer(spec, dtype, backend=ReferenceBackend(DEVICE))
    first = 126 if ON_GPU else 30
    for layout in ([(0, first), (0, 0), (0, 5)], [(first, 5), (0, 2), (5, 1)]):
        chunks = [(start, make_rows(spec, count)) for start, count in layout]

        actual, expected = (torch.cat(layer.run(*chunks)) for layer in (ours, theirs))

        assert_rows_close(actual, expected, dtype)


@pytest.mark.parametrize("window", [None, MAX_LENGTH // 2])
def test_a_context_that_wraps_around_the_lanes_equals_the_reference(window):
    spec = make_spec((0, 0), window=window)
    ours = Layer(spec, torch.bfloat16)
    ours.memory.normal_()
    theirs = Layer(spec, torch.bfloat16, backend=ReferenceBackend(DEVICE))
    theirs.memory.copy_(ours.memory)
    theirs.table = ours.table
    chunk = (MAX_LENGTH - 3, make_rows(spec, 3))

    assert_rows_close(*ours.run(chunk), *theirs.run(chunk), torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window"),
    [
        (torch.float16, 64, 70),
        pytest.param(torch.bfloat16, 128, None, marks=pytest.mark.gpu),
        pytest.param(torch.float32, 16, None, marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, 256, None, marks=pytest.mark.gpu),
    ],
)
def test_a_row_has_the_same_bits_for_any_chunks_neighbours_and_page_size(dtype, head_dim, window):
    length = MAX_LENGTH
    spec = make_spec((0, 0, 0, 1, 1, 1) if ON_GPU else (0,), head_dim, window, normed=True)
    rows = make_rows(spec, length)
    [whole] = Layer(spec, dtype).run((0, rows))

    layer, pieces, start = Layer(spec, dtype, page_size=5), [], 0
    for index, count in enumerate([1, 60, length - 67, 5, 1]):
        neighbour = (index, make_rows(spec, 1))
        pieces.append(layer.run(neighbour, (start, rows[start : start + count]))[1])
        start += count

    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(
    ("dtype", "window", "start", "side"),
    [
        (torch.float16, None, 61, [(62, -1), (63, 0), (64, 1), (64, -1), (3, -1)]),
        (torch.float32, 2, 64, [(31, -1), (32, 0), (33, 1), (64, -1)]),
        (torch.float32, None, 50, [(64, -1), (30, -1), (31, 1), (32, 2), (65, 0), (31, 1)]),
    ],
    ids=["a program a lane", "side rows alone", "lanes in turn"],
)
def test_a_side_row_has_the_bits_of_a_cached_row_and_leaves_no_trace(
    dtype, window, start, side, monkeypatch
):
    if start == 50:
        monkeypatch.setattr(attention, "_FULL_GRID", 0)
    spec = make_spec(head_dim=24, window=window, normed=True)
    rows, side_qkv = make_rows(spec, 64), make_rows(spec, len(side))
    tree, plain = Layer(spec, dtype), Layer(replace(spec, only_caches=True), dtype)
    plain.run((0, rows[:start]))
    tree.memory.copy_(plain.memory)
    batch = tree_batch(start, 64 - start, side, plain.table[0, :4])

    found = tree.backend.attention(torch.cat((rows[start:], side_qkv)), tree.cache, batch, spec)

    plain.spec = spec
    expected = [*plain.run((start, rows[start:]))]
    assert torch.equal(tree.memory.view(torch.int16), plain.memory.view(torch.int16))
    for node, (position, _) in enumerate(side):
        plain.memory.copy_(tree.memory)
        first = int(batch.branches.forks[64 - start + node])
        chain = as_chain(rows, side, side_qkv, node)
        expected.append(plain.run((first, chain[first:]))[0][position - first :])
    assert torch.equal(found, torch.cat(expected))


@pytest.mark.parametrize(
    ("is_causal", "window", "count"), [(True, None, 3), (False, None, 5), (False, 2, 12)]
)
def test_the_options_for_heads_equal_the_reference(is_causal, window, count):
    spec = replace(make_spec((0, 0), 8, window), first_key=17, is_causal=is_causal)
    context, block = (17, make_rows(spec, 13)), (30, make_rows(spec, count))
    outputs = []
    for backend in (None, ReferenceBackend(DEVICE)):
        layer = Layer(replace(spec, only_caches=True), torch.float32, backend=backend)
        layer.run(context)
        layer.spec = spec
        outputs.append(torch.cat(layer.run(block, (17, context[1][:2]))))

    assert_rows_close(*outputs, torch.float32)


def test_padding_touches_no_page_and_changes_no_row():
    spec = make_spec()
    plain, padded = Layer(spec, torch.bfloat16), Layer(spec, torch.bfloat16)
    padded.table = plain.table
    chunk, nothing = (0, make_rows(spec, 3)), (0, make_rows(spec, 0))

    assert torch.equal(padded.run(chunk, nothing, padding=4)[0], *plain.run(chunk))
    assert torch.equal(padded.memory.view(torch.int16), plain.memory.view(torch.int16))


def test_broken_attention_warns_and_gives_way_to_the_reference(monkeypatch):
    monkeypatch.setattr(attention, "attention", lambda qkv, *_: qkv.chunk(2, dim=1)[0])
    monkeypatch.setattr(triton_backend, "_verdicts", {})
    spec = make_spec()
    chunk = (0, make_rows(spec, 4))

    with pytest.warns(RuntimeWarning, match="attention failed the first-use check"):
        [actual] = Layer(spec, torch.float32).run(chunk)

    assert torch.equal(actual, *Layer(spec, torch.float32, 16, ReferenceBackend(DEVICE)).run(chunk))
