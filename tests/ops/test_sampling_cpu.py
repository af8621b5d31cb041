import math
import random

import pytest
import torch

from specstep.ops import native
from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.cpu import load_cpu_kernels
from specstep.ops.sampling.interface import (
    LOGITS_DTYPES,
    Drafts,
    Entry,
    Filters,
    Flag,
    Rule,
    Status,
    Table,
)
from specstep.ops.sampling.reference import ReferenceKernels
from support.cpu_paths import NATIVE_PATHS, threads

CPU = torch.device("cpu")
KEY = torch.tensor([-0x123456789ABCDEF])
REFERENCE = ReferenceKernels()
PATHS = [path for path in NATIVE_PATHS if path != "avx512_vnni"]
MAX_DRAFTS = 3

pytestmark = pytest.mark.skipif(not PATHS, reason="the C++ kernels are not built")

SHAPES = {
    "flat": torch.randn,
    "peaked": lambda size: torch.empty(size).exponential_() * 2,
    "long tail": lambda size: torch.empty(size).exponential_() * 0.9,
    "ties": lambda size: (torch.randn(size) * 2).round(),
    "equal": lambda size: torch.full(size, -3.0),
    "sorted": lambda size: torch.randn(size).sort().values,
    "masked": lambda size: torch.randn(size).masked_fill(torch.rand(size) < 0.7, -math.inf),
    "zeros": lambda size: torch.randn(size).sign() * 0.0,
    "subnormal": lambda size: torch.randn(size) * 1e-41,
    "huge": lambda size: (torch.rand(size) * 2 - 1) * 3.4e38,
    # The sample that guides top-p sees only the start of each group of 64.
    "misleading": lambda size: torch.randn(size) + (torch.arange(size[-1]) % 64 >= 16) * 3,
}


def every_path():
    return [load_cpu_kernels(path) for path in PATHS]


def random_filters(rng, vocab):
    return Filters(
        scale=rng.choice([1.0, 1.0, 1.25, 0.4, 20.0, 1e-30, 1e30]),
        log_min_p=rng.choice([-math.inf] * 4 + [0.0, -1.1, -7.3]),
        top_p=rng.choice([1.0, 1.0, 1e-9, 0.3137, 0.9013, 0.9871]),
        top_k=rng.choice([0, 0, 0, 0, 1, 5, 50, vocab // 3, vocab + 1]),
    )


def random_rows(rng, count, vocab, bad_rate=0.05):
    rows = SHAPES[rng.choice(list(SHAPES))]((count, vocab))
    for row in rows:
        if rng.random() < bad_rate:
            place = rng.choice([rng.randrange(vocab), vocab - 1, slice(None)])
            row[place] = rng.choice([math.nan, -math.nan, math.inf, -math.inf])
    return rows


def with_gaps(rows, dtype):
    """Gives rows an odd stride, with NaN between them to catch a read past their ends."""
    padded = torch.full((len(rows), rows.shape[1] + 3), math.nan, dtype=dtype)
    return padded[:, 1:-2].copy_(rows)


class Batch:
    """Requests with every rule, flag and filter, and with some bad rows and drafts."""

    def __init__(self, seed, size, vocab, dtype=torch.float32, draft_dtype=torch.float32):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.entries, self.draft_logits, self.draft_dtype = [], [], draft_dtype
        rows, self.tokens = [], []
        for index in range(size):
            rows.append(random_rows(rng, MAX_DRAFTS + 1, vocab))
            entry = Entry(
                random_filters(rng, vocab),
                first_row=index * (MAX_DRAFTS + 1),
                rule=rng.choice([*Rule, Rule.REJECTION, Rule.BLOCK, Rule.BLOCK]),
                flags=sum(flag for flag in Flag if rng.random() < 0.2),
                seed=rng.getrandbits(64),
                stream=rng.getrandbits(32),
                position=rng.randrange(5000),
            )
            self.entries.append(self._add_drafts(rng, entry, rows[-1]))
        self.logits = with_gaps(torch.cat(rows), dtype)
        self.table = Table.pack(self.entries, CPU)

    def _add_drafts(self, rng, entry, rows):
        count, vocab = rng.choice([0, 1, 2, MAX_DRAFTS, MAX_DRAFTS]), rows.shape[1]
        error = random_rows(rng, count, vocab, bad_rate=0.1).clamp(-1, 1) * rng.choice([0, 0.3, 1])
        logits = with_gaps(rows[:count] + error, self.draft_dtype)
        entry = entry._replace(num_drafts=count, first_draft=len(self.tokens))
        for step in range(count):
            table = Table.pack([entry._replace(first_row=step)], CPU)
            token = load_cpu_kernels(PATHS[-1]).draw(logits, table, KEY, step).tokens.item()
            self.tokens.append(rng.choice([-1, vocab, 0]) if rng.random() < 0.05 else token)
        drawn = count and rng.random() < 0.8
        self.draft_logits.append(logits if drawn else None)
        address = logits.data_ptr() if drawn else 0
        return entry._replace(draft_stride=logits.stride(0), draft_address=address)

    def verify(self, kernels, table=None):
        tokens = torch.tensor(self.tokens, dtype=torch.int64)
        drafts = Drafts(tokens, MAX_DRAFTS, self.draft_logits, self.draft_dtype)
        return kernels.verify(self.logits, table or self.table, KEY, drafts)

    def results(self, kernels, indices):
        table = Table.pack([self.entries[index] for index in indices], CPU)
        given = torch.tensor(indices) % self.logits.shape[1]
        return [
            self.verify(kernels, table),
            kernels.probs(self.logits, table),
            *kernels.draw(self.logits, table, KEY, 1),
            *kernels.logprobs(self.logits, table, given, 3),
        ]


def assert_same_distributions(probs, expected):
    # Rounding may move a cut by a token or two.
    assert (probs - expected).abs().sum(dim=-1).max() < 2e-4


@pytest.mark.parametrize("vocab", [1, 2, 7, 63, 64, 65, 1000, 1025, 4200])
def test_verify_equals_the_reference(vocab):
    dtypes = LOGITS_DTYPES[vocab % 3], LOGITS_DTYPES[vocab // 2 % 3]
    batch = Batch(vocab, 200 if vocab < 100 else 60, vocab, *dtypes)
    expected = batch.verify(REFERENCE)
    assert expected[:, 1].unique().tolist() == [0, 1, 2, 3]
    assert {Status.OK, Status.NOT_FINITE} <= set(expected[:, 0].tolist())
    for kernels in every_path():
        assert batch.verify(kernels).tolist() == expected.tolist(), kernels.name


@pytest.mark.parametrize("dtype", LOGITS_DTYPES)
@pytest.mark.parametrize("vocab", [1, 5, 130, 4200])
def test_draws_and_probabilities_equal_the_reference(vocab, dtype):
    batch = Batch(vocab + 1, 60, vocab, dtype)
    drawn = REFERENCE.draw(batch.logits, batch.table, KEY, 2)
    probs = REFERENCE.probs(batch.logits, batch.table)
    for kernels in every_path():
        tokens, confidence = kernels.draw(batch.logits, batch.table, KEY, 2)
        assert tokens.tolist() == drawn.tokens.tolist(), kernels.name
        torch.testing.assert_close(confidence, drawn.confidence)
        torch.testing.assert_close(kernels.probs(batch.logits, batch.table), probs)


@pytest.mark.parametrize(("vocab", "n"), [(1, 1), (9, 9), (130, 0), (130, 130), (4200, 20)])
def test_logprobs_equal_the_reference(vocab, n):
    batch = Batch(n, 60, vocab)
    given = torch.randint(vocab, (60,))
    given[:2] = torch.tensor([-1, vocab])
    expected = REFERENCE.logprobs(batch.logits, batch.table, given, n)
    valid = expected.ranks > 0
    for kernels in every_path():
        result = kernels.logprobs(batch.logits, batch.table, given, n)
        assert result.ranks.tolist() == expected.ranks.tolist(), kernels.name
        assert torch.equal(result.token_ids[valid], expected.token_ids[valid])
        torch.testing.assert_close(result.logprobs[valid], expected.logprobs[valid])


@pytest.mark.parametrize("shape", SHAPES)
def test_cuts_of_a_large_vocabulary_equal_the_reference(shape):
    logits = SHAPES[shape]((1, 262_144 if shape in ("flat", "equal") else 49_153))
    cuts = [Filters(top_p=0.95), Filters(top_p=0.2), Filters(top_k=20_000), Filters(1, -9, 0.9, 50)]
    entries = [Entry(cut, 0, Rule.REJECTION, stream=index) for index, cut in enumerate(cuts)]
    table = Table.pack(entries, CPU)
    expected = REFERENCE.probs(logits, table)
    for kernels in every_path():
        probs = kernels.probs(logits, table)
        assert_same_distributions(probs, expected)
        assert (probs[2] > 0).sum() == (expected[2] > 0).sum()
        tokens = kernels.draw(logits, table, KEY, 0).tokens
        assert (probs.gather(1, tokens[:, None]) > 0).all()


def test_ties_at_a_cut_go_to_the_lower_ids():
    logits = torch.tensor([[0.2, 0.4, 0.2, 0.2]]).log()
    table = Table.pack([Entry(Filters(top_k=2), 0), Entry(Filters(top_p=0.5), 0)], CPU)
    for kernels in every_path():
        expected = torch.tensor([[1 / 3, 2 / 3, 0, 0]] * 2)
        torch.testing.assert_close(kernels.probs(logits, table), expected)


@pytest.mark.parametrize("path", PATHS)
def test_results_do_not_depend_on_the_batch_or_the_threads(path):
    kernels, batch = load_cpu_kernels(path), Batch(3, 24, 9001)
    with threads(1):
        expected = batch.results(kernels, range(24))
    for count in (2, 3):
        for indices in (random.Random(count).sample(range(24), 24), *([i] for i in range(24))):
            with threads(count):
                results = batch.results(kernels, indices)
            for result, whole in zip(results, expected, strict=True):
                assert torch.equal(result, whole[indices])


@pytest.mark.skipif("avx512" not in PATHS, reason="needs AVX-512")
def test_vector_width_changes_no_bit():
    batch = Batch(4, 40, 9001)
    narrow, wide = (batch.results(load_cpu_kernels(path), range(40)) for path in ("avx2", "avx512"))
    assert all(map(torch.equal, narrow, wide))


@pytest.mark.parametrize("path", ["reference", *PATHS])
def test_the_forced_path_is_selected(path, monkeypatch):
    monkeypatch.setenv(native.PATH_VARIABLE, path)
    assert select_sampling_kernels(CPU).name.endswith(path)
