import random

import pytest
import torch

from specstep.ops import native
from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.cpu import load_cpu_kernels
from specstep.ops.sampling.interface import (
    LOGITS_DTYPES,
    Entry,
    Filters,
    Rule,
    Status,
    Table,
)
from support.cpu_paths import NATIVE_PATHS, threads
from support.sampling_batches import CPU, KEY, REFERENCE, SHAPES, Batch, assert_same_distributions

PATHS = [path for path in NATIVE_PATHS if path != "avx512_vnni"]

pytestmark = pytest.mark.skipif(not PATHS, reason="the C++ kernels are not built")


def every_path():
    return [load_cpu_kernels(path) for path in PATHS]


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
    drawn = batch.draw(REFERENCE)
    probs = REFERENCE.probs(batch.logits, batch.table)
    for kernels in every_path():
        tokens, confidence = batch.draw(kernels)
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
        tokens = kernels.draw(logits, table, KEY, KEY.new_empty(len(cuts), 0)).tokens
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


@pytest.mark.parametrize("lead", [9, 14])
def test_top_p_finds_its_cut_when_the_likeliest_tokens_are_neighbours(lead):
    logits = torch.randn(1, 20_000) + (torch.arange(20_000) < 10) * lead
    table = Table.pack([Entry(Filters(top_p=top_p), 0) for top_p in (0.5, 0.9, 0.999)], CPU)
    expected = REFERENCE.probs(logits, table)
    for kernels in every_path():
        assert_same_distributions(kernels.probs(logits, table), expected)
