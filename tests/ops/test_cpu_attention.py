import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

from specstep.ops.backend import AttentionSpec, Branches, KvPages, RaggedBatch, RmsNorm
from specstep.ops.cpu import CpuBackend
from specstep.ops.reference import ReferenceBackend
from support.cpu_paths import NATIVE_PATHS, X86_PATHS, threads
from support.trees import as_chain, tree_batch

MAX_POSITIONS = 160
CASES = {
    "grouped": {"kv_head_of": (0, 0, 0, 1, 1, 1), "head_dim": 64},
    "uneven groups": {"kv_head_of": (0, 1, 1, 1, 2), "head_dim": 80, "normed": True},
    "tiny heads": {"kv_head_of": (0, 1), "head_dim": 2},
    "odd size": {"kv_head_of": (0,) * 7, "head_dim": 10, "normed": True, "window": 37},
    "short window": {"kv_head_of": (0,), "head_dim": 16, "window": 3},
    "long window": {"kv_head_of": (0, 0), "head_dim": 128, "window": 70},
}
every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(params=NATIVE_PATHS)
def backend(request):
    return CpuBackend(request.param)


def make_spec(kv_head_of, head_dim, window=None, normed=False):
    angles = torch.rand(MAX_POSITIONS, head_dim // 2) * 6.3
    norms = [RmsNorm(torch.rand(head_dim) + 0.5, 1e-6) if normed else None for _ in "qk"]
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    return AttentionSpec(kv_head_of, head_dim, head_dim**-0.5, rotary, window, *norms)


def random_rows(spec, count):
    return torch.randn(count, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Cache:
    """Shuffled pages for three sequences, full of NaN until written."""

    def __init__(self, backend, spec, dtype=torch.float32, page_size=16):
        self.backend, self.spec = backend, spec
        count = 3 * -(-MAX_POSITIONS // page_size)
        shape = (2, count, spec.num_kv_heads, page_size * spec.head_dim)
        self.pages = KvPages(*torch.full(shape, torch.nan, dtype=dtype), page_size)
        self.table = torch.randperm(count, dtype=torch.int32).view(3, -1)

    def feed(self, *runs):
        """Runs one `(first position, rows)` for each sequence, and returns each one's output."""
        counts = [len(rows) for _, rows in runs]
        positions = [first + i for first, rows in runs for i in range(len(rows))]
        starts = ints([0, *accumulate(counts)])
        batch = RaggedBatch(ints(positions), starts, self.table[: len(runs)], max(counts))
        qkv = torch.cat([rows for _, rows in runs])
        return self.backend.attention(qkv, self.pages, batch, self.spec).split(counts)

    def feed_in_chunks(self, rows, cuts=()):
        bounds = pairwise([0, *cuts, len(rows)])
        return torch.cat([self.feed((start, rows[start:end]))[0] for start, end in bounds])


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_matches_the_reference(backend, case, dtype):
    spec = make_spec(**CASES[case])
    prompts = [(0, random_rows(spec, count)) for count in (141, 0, 17)]
    later = [(first, random_rows(spec, count)) for first, count in ((141, 1), (0, 5), (17, 8))]
    ours, reference = Cache(backend, spec, dtype), Cache(ReferenceBackend(), spec, dtype)
    # A key within rounding of a 16-bit tie may be cached either way.
    tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}[dtype]
    for runs in (prompts, later):
        assert_close(ours.feed(*runs), reference.feed(*runs), atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cache_rounds_as_pytorch_does(backend, dtype):
    spec = make_spec((0,), 512)
    rows = random_rows(spec, 1)
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 3 * 2**-25, 65519.0, 65520.0, 0.0, torch.nan]
    values = torch.cat([torch.randn(504) * torch.logspace(-9, 6, 504), torch.tensor(ties)])
    rows[0, -512:] = values
    [found] = Cache(backend, spec, dtype).feed_in_chunks(rows)
    assert_close(found, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@every_case
def test_bits_do_not_depend_on_chunks_pages_threads_or_neighbours(backend, case):
    spec = make_spec(**CASES[case])
    rows = random_rows(spec, 150)
    whole = Cache(backend, spec).feed_in_chunks(rows)
    for cuts in (range(1, 150), range(7, 150, 7), (64, 65, 130)):
        assert torch.equal(Cache(backend, spec).feed_in_chunks(rows, cuts), whole)
    for page_size in (1, 5, 24, 32):
        cache = Cache(backend, spec, page_size=page_size)
        assert torch.equal(cache.feed_in_chunks(rows, (90, 91)), whole)
    with threads(3):
        _, found = Cache(backend, spec).feed((0, random_rows(spec, 9)), (0, rows))
    assert torch.equal(found, whole)


@every_case
@pytest.mark.parametrize(
    ("dtype", "page_size", "start"),
    [(torch.float32, 5, 70), (torch.float16, 16, 70), (torch.bfloat16, 16, 85)],
    ids=["odd pages", "in place", "side rows alone"],
)
def test_a_side_row_has_the_bits_of_a_cached_row_and_leaves_no_trace(
    backend, case, dtype, page_size, start
):
    spec, rng = make_spec(**CASES[case]), random.Random(0)
    side = [(position, -1) for position in (80, 64, 64, 85, 0, 79, 15, 62)]
    side += [(63, 7), *((64 + step, 8 + step) for step in range(4))]
    for _ in range(12):
        parent = rng.randrange(len(side))
        side.append((side[parent][0] + 1, parent))
    rows, side_qkv = random_rows(spec, 90), random_rows(spec, len(side))

    def run(backend):
        cache = Cache(backend, spec, dtype, page_size)
        cache.feed_in_chunks(rows[:start])
        batch = tree_batch(start, 85 - start, side, cache.table[0, : -(-85 // page_size)])
        out = backend.attention(torch.cat([rows[start:85], side_qkv]), cache.pages, batch, spec)
        return torch.cat([out[: 85 - start], *cache.feed((85, rows[85:])), out[85 - start :]])

    plain = Cache(backend, spec, dtype)
    expected = [plain.feed_in_chunks(rows)[start:]]
    for node in range(len(side)):
        expected.append(plain.feed_in_chunks(as_chain(rows, side, side_qkv, node))[-1:])
    assert torch.equal(run(backend), torch.cat(expected))
    with threads(3):
        assert torch.equal(run(backend), torch.cat(expected))
    tolerance = 1e-2 if dtype == torch.bfloat16 else 2e-3
    assert_close(run(ReferenceBackend()), torch.cat(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("path", [*NATIVE_PATHS, "reference"])
@pytest.mark.parametrize(
    ("first_key", "is_causal", "window"),
    [(1, True, None), (19, True, 30), (0, False, None), (1, False, 3)],
)
def test_rows_see_exactly_the_positions_that_the_spec_names(path, first_key, is_causal, window):
    backend = ReferenceBackend() if path == "reference" else CpuBackend(path)
    spec = replace(make_spec((0, 0, 0), 64, window), first_key=first_key, is_causal=is_causal)
    # With equal scores and one-hot values, an output shows which positions were seen.
    rows = torch.cat([torch.zeros(60, 4 * 64), torch.eye(60, 64)], dim=1)
    cache = Cache(backend, replace(spec, only_caches=True))
    cache.feed((first_key, rows[first_key:40]), (first_key, rows[first_key:40]))
    cache.spec = spec

    outputs = cache.feed((40, rows[40:]), (40, rows[40:43]))

    for found, end in zip(outputs, (60, 43), strict=True):
        keys, age = torch.arange(64), torch.arange(40, end)[:, None] - torch.arange(64)
        near = (age >= 0) & (age < (window or 64)) if is_causal else age.abs() <= (window or 64)
        seen = near & (keys >= first_key) & (keys < end)
        assert_close(found, (seen / seen.sum(1, keepdim=True)).repeat(1, 3))


@every_case
def test_only_caching_leaves_the_cache_that_attending_does(backend, case):
    spec = make_spec(**CASES[case])
    rows, cache = random_rows(spec, 70), Cache(backend, replace(spec, only_caches=True))
    with threads(3):
        cache.feed_in_chunks(rows[:60])
    cache.spec = spec
    assert torch.equal(*cache.feed((60, rows[60:])), Cache(backend, spec).feed_in_chunks(rows)[60:])


@pytest.mark.parametrize("make_backend", [CpuBackend, ReferenceBackend])
def test_side_rows_need_causal_attention(make_backend):
    spec = replace(make_spec((0,), 2), is_causal=False)
    cache = Cache(make_backend(), spec)
    batch = tree_batch(0, 1, [(0, -1)], cache.table[0])
    with pytest.raises(ValueError, match="is_causal=False"):
        cache.backend.attention(random_rows(spec, 2), cache.pages, batch, spec)


def test_a_head_has_the_same_bits_on_any_rank(backend):
    spec = make_spec((0, 0, 0, 1, 1, 1), 32)
    rows = random_rows(spec, 40)
    whole = Cache(backend, spec).feed_in_chunks(rows)
    share = Cache(backend, replace(spec, kv_head_of=(0, 1, 1, 1)))
    assert torch.equal(share.feed_in_chunks(rows[:, 2 * 32 :]), whole[:, 2 * 32 :])


@every_case
@pytest.mark.parametrize("path", X86_PATHS[1:])
def test_the_x86_paths_give_the_same_bits(path, case):
    spec = make_spec(**CASES[case])
    rows = random_rows(spec, 100)
    found, expected = (Cache(CpuBackend(p), spec) for p in (path, X86_PATHS[0]))
    assert torch.equal(found.feed_in_chunks(rows), expected.feed_in_chunks(rows))


@every_case
def test_a_nan_row_reaches_only_the_rows_that_see_it(backend, case):
    spec = make_spec(**CASES[case])
    rows, other = random_rows(spec, 120), random_rows(spec, 30)
    clean, clean_other = Cache(backend, spec).feed((0, rows), (0, other))
    rows[21] = torch.nan
    found, found_other = Cache(backend, spec).feed((0, rows), (0, other))
    clean[21 : 21 + (spec.window or 120)] = torch.nan
    assert_close(found, clean, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found_other, clean_other)


def test_rolled_back_rows_leave_no_trace(backend):
    spec = make_spec(**CASES["grouped"])
    rows, cache = random_rows(spec, 23), Cache(backend, spec)
    cache.feed_in_chunks(torch.cat([rows[:20], random_rows(spec, 8) * torch.inf]))
    [found] = cache.feed((20, rows[20:]))
    assert torch.equal(found, Cache(backend, spec).feed_in_chunks(rows)[20:])


def test_padding_rows_touch_no_page(backend):
    spec = make_spec(**CASES["grouped"])
    cache = Cache(backend, spec)
    batch = RaggedBatch(ints([0, 1, 0, 0]), ints([0, 2, 2, 2]), cache.table, 2)
    backend.attention(random_rows(spec, 4), cache.pages, batch, spec)
    assert cache.pages.values.isfinite().sum() == 2 * spec.num_kv_heads * spec.head_dim


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": ints([0, 2])}, "consecutive"),
        ({"positions": ints([-1, 0])}, "not negative"),
        ({"positions": ints([0, -1])}, "not negative"),
        ({"positions": ints([159, 160])}, "rotary table"),
        ({"positions": ints([15, 16])}, "page table"),
        ({"positions": torch.arange(2)}, "positions must be"),
        ({"positions": ints([0, 1, 2])}, "qkv must be"),
        ({"row_starts": ints([0, 3])}, "row_starts must rise"),
        ({"row_starts": ints([1, 2])}, "row_starts must rise"),
        ({"row_starts": ints([0, 1, 2])}, "row_starts must be"),
        ({"page_table": ints([[30]])}, "outside the cache"),
        ({"page_table": ints([[-1]])}, "outside the cache"),
        ({"page_size": 8}, "the cache holds"),
        ({"page_size": 0}, "page_size=0"),
        ({"values": torch.ones(1, 2, 32)}, "values must be"),
        ({"keys": torch.ones(30, 2, 32).double()}, "not torch.float64"),
        ({"kv_head_of": (1, 0)}, "kv_head_of"),
        ({"head_dim": 3}, "even"),
        ({"window": 0}, "window"),
        ({"rotary": torch.ones(160, 4)}, "rotary must be"),
        ({"first_key": 1}, "below first_key"),
        ({"branches": Branches(ints([1, 1]), ints([[0], [2]]))}, "fork and path"),
        ({"branches": Branches(ints([1, 0]), ints([[0], [1]]))}, "fork and path"),
        ({"branches": Branches(ints([1, 0]), ints([[0, 0], [0, 1]]))}, "fork and path"),
        ({"branches": Branches(ints([9, 2]), ints([[0], [0]]))}, "fork and path"),
        ({"branches": Branches(ints([1]), ints([[0], [1]]))}, "forks must be"),
        ({"q_norm": RmsNorm(torch.ones(3), 0.0)}, "norm of 3"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(change, message):
    backend, spec = CpuBackend(), make_spec(**CASES["tiny heads"])
    pages = Cache(backend, spec).pages
    arguments = [pages, RaggedBatch(ints([0, 1]), ints([0, 2]), ints([[0]]), 2), spec]
    [field] = change
    arguments = [replace(a, **change) if hasattr(a, field) else a for a in arguments]
    with pytest.raises(ValueError, match=message):
        backend.attention(random_rows(spec, 2), *arguments)
    assert pages.keys.isnan().all()
