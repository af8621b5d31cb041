import math
import random

import pytest
import torch

pytest.importorskip("triton")

from specstep.ops.gpu.first_use import is_interpreted
from specstep.ops.sampling import select, select_sampling_kernels
from specstep.ops.sampling.gpu import kernels
from specstep.ops.sampling.gpu.records import TILE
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
from support.sampling_batches import REFERENCE, SHAPES, Batch, assert_same_distributions
from support.triton_device import DEVICE, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error::RuntimeWarning")]

TRITON = kernels.TritonKernels()
TWO_TILES = TILE.value + 65
# Vocabularies and batch sizes. The interpreter takes a good part of a second for each entry.
if is_interpreted():
    SIZES, LARGE_VOCAB = {7: 20, TWO_TILES: 6}, TWO_TILES
else:
    SIZES = {1: 300, 2: 300, 7: 600, 65: 600, TILE.value: 200, TWO_TILES: 400, 9001: 200}
    LARGE_VOCAB = 151_936


def make_batch(vocab, seed):
    dtypes = LOGITS_DTYPES[vocab % 3], LOGITS_DTYPES[vocab // 2 % 3]
    return Batch(vocab + seed, SIZES[vocab], vocab, *dtypes, DEVICE)


@pytest.mark.parametrize("vocab", SIZES)
def test_verify_equals_the_reference(vocab):
    batch = make_batch(vocab, seed=5)
    expected = batch.verify(REFERENCE)
    assert len(expected[:, 1].unique()) > 1
    assert batch.verify(TRITON).tolist() == expected.tolist()


@pytest.mark.parametrize("vocab", SIZES)
def test_a_greedy_table_equals_the_reference(vocab):
    batch = make_batch(vocab, seed=5)
    table = Table.pack([entry._replace(rule=Rule.GREEDY) for entry in batch.entries], DEVICE)
    assert table.is_greedy and not batch.table.is_greedy
    assert batch.verify(TRITON, table).tolist() == batch.verify(REFERENCE, table).tolist()


@pytest.mark.parametrize(
    ("row", "value", "status", "kept"),
    [
        (0, 0.0, Status.OK, 0),
        (9, 0.0, Status.OK, 9),
        (8, -math.inf, Status.NO_TOKEN, 8),
        (8, math.nan, Status.NOT_FINITE, 8),
        (9, math.inf, Status.NOT_FINITE, 9),
    ],
)
def test_a_long_greedy_chain_stops_at_the_right_row(row, value, status, kept):
    logits, key = torch.randn(10, TILE.value).to(DEVICE), torch.tensor([5], device=DEVICE)
    drafts = Drafts(logits[:9].argmax(1), 9, [None] * 2)
    logits[row] = value
    padding = Entry(Filters(), 0, flags=Flag.NO_BONUS)
    table = Table.pack([padding, Entry(Filters(), 0, num_drafts=9)], DEVICE)
    result = TRITON.verify(logits, table, key, drafts)
    assert result[:, :2].tolist() == [[Status.OK, 0], [status, kept]]
    assert torch.equal(result, REFERENCE.verify(logits, table, key, drafts))


@pytest.mark.parametrize("vocab", SIZES)
def test_draws_equal_the_reference(vocab):
    batch = make_batch(vocab, seed=1)
    torch.testing.assert_close(batch.draw(TRITON), batch.draw(REFERENCE))


@pytest.mark.parametrize(("vocab", "n"), [(7, 0), (7, 7), (TWO_TILES, 5)])
def test_logprobs_equal_the_reference(vocab, n):
    batch = Batch(n, SIZES[TWO_TILES], vocab, device=DEVICE)
    given = torch.randint(vocab, (len(batch.entries),))
    given[:2] = torch.tensor([-1, vocab])
    arguments = batch.logits, batch.table, given.to(DEVICE), n
    result, expected = TRITON.logprobs(*arguments), REFERENCE.logprobs(*arguments)
    valid = expected.ranks > 0
    assert result.ranks.tolist() == expected.ranks.tolist()
    assert torch.equal(result.token_ids[valid], expected.token_ids[valid])
    torch.testing.assert_close(result.logprobs[valid], expected.logprobs[valid])


@pytest.mark.parametrize("shape", ["peaked", "ties", "equal"] if is_interpreted() else SHAPES)
def test_cuts_equal_the_reference(shape):
    logits = SHAPES[shape]((1, LARGE_VOCAB)).to(DEVICE)
    cuts = [Filters(top_p=0.95), Filters(top_k=LARGE_VOCAB // 3), Filters(1, -9, 0.91, 50)]
    table = Table.pack([Entry(cut, 0) for cut in cuts], DEVICE)
    probs, expected = TRITON.probs(logits, table), REFERENCE.probs(logits, table)
    assert_same_distributions(probs, expected)
    assert torch.equal(probs[1:] > 0, expected[1:] > 0)


def test_ties_at_a_cut_go_to_the_lower_ids_and_bad_rows_have_no_tokens():
    rows = [[0.2, 0.4, 0.2, 0.2], [0.5, math.nan, 0.5, 0], [0, 0, 0, 0]]
    cuts = [(Filters(top_k=2), 0), (Filters(top_p=0.5), 0), (Filters(top_p=0.5), 1), (Filters(), 2)]
    table = Table.pack([Entry(*cut) for cut in cuts], DEVICE)
    probs = TRITON.probs(torch.tensor(rows, device=DEVICE).log(), table)
    torch.testing.assert_close(
        probs.cpu(), torch.tensor([[1 / 3, 2 / 3, 0, 0]] * 2 + [[0] * 4] * 2)
    )


@pytest.mark.parametrize("k", [0, 33] if is_interpreted() else [0, 1, 33, 128])
def test_a_model_that_drafts_for_itself_keeps_every_draft(k):
    logits, key = torch.randn(k + 1, 50).to(DEVICE), torch.tensor([5], device=DEVICE)
    place = {"num_drafts": k, "draft_stride": 50, "draft_address": logits.data_ptr()}
    table = Table.pack([Entry(Filters(0.7), 0, Rule.BLOCK, **place)], DEVICE)
    drafts = Drafts(torch.randint(50, (k,)).to(DEVICE), k, [logits[:k]])
    result = TRITON.verify(logits, table, key, drafts)
    assert result[0, 1] == k
    assert torch.equal(result, REFERENCE.verify(logits, table, key, drafts))


def test_kernels_that_give_a_wrong_answer_are_replaced_by_the_reference(monkeypatch):
    class Wrong(type(REFERENCE)):
        def probs(self, logits, table):
            return super().probs(logits, table).roll(1, 1)

    monkeypatch.setattr(kernels, "TritonKernels", Wrong)
    with pytest.warns(RuntimeWarning, match="sampler failed the first-use check"):
        assert type(select._triton_or_reference.__wrapped__(DEVICE)) is type(REFERENCE)


def test_the_kernels_pass_their_first_use_check():
    assert select_sampling_kernels(DEVICE).name == "triton"


@pytest.mark.gpu
def test_results_do_not_depend_on_the_batch_or_the_run():
    batch = Batch(3, 32, 50_257, device=DEVICE)
    expected = batch.results(TRITON, range(32))
    shuffles = [random.Random(seed).sample(range(32), 32) for seed in range(100)]
    for indices in (*shuffles, *([index] for index in range(32))):
        for result, whole in zip(batch.results(TRITON, indices), expected, strict=True):
            torch.testing.assert_close(result, whole[indices], rtol=0, atol=0, equal_nan=True)
