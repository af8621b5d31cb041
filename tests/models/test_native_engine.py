"""The engine's cache, against passes that use none."""

import random
from array import array

import pytest
import torch

from specstep.core.errors import RequestError, SpecstepError
from specstep.core.feed import Feed
from specstep.models.batching import Span, copy_together, flatten_spans, group_spans
from specstep.models.engine import BoundedCache
from support.checkpoints import tiny_checkpoint
from support.native import assert_same_logits, fresh_logits, native_engine, random_tokens
from support.trees import lineage, random_parents, tree_feed


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


def count_rows(engine):
    """Returns a list that gets the rows and wanted logits of each of the engine's inner passes."""
    passes, run = [], engine.run_decoder

    def counted(token_ids, batch, logit_rows):
        passes.append((len(token_ids), len(logit_rows)))
        return run(token_ids, batch, logit_rows)

    engine.run_decoder = counted
    return passes


def whole(request_id, tokens, salt="", **options):
    return Feed(request_id, tokens, len(tokens), cache_salt=salt, **options)


@pytest.mark.parametrize("config", [{}, {"family": "mistral", "sliding_window": 8}])
def test_refused_drafts_leave_no_trace_across_page_edges(tmp_path, config):
    engine = native_engine(tiny_checkpoint(tmp_path, **config), page_size=4, kv_cache_tokens=128)
    tokens = random_tokens(7)
    for step in range(20):
        drafts = random_tokens(6, seed=step)
        logits = engine.forward([whole(0, tokens, drafts=drafts, num_logits=7)])
        assert_same_logits(engine, logits, fresh_logits(engine, tokens + drafts, 7))
        tokens += [*drafts[: step % 3], 255 - drafts[step % 3]]
        engine.truncate(0, len(tokens) - 1)
        assert engine.num_cached(0) == len(tokens) - 1
    engine.free(0)
    assert engine.cache_usage == engine.cache_bytes_in_use == 0


@pytest.mark.parametrize("max_rows", [3, 512])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_side_drafts_get_the_logits_of_their_own_sequences(model, max_rows, quantization):
    engine = native_engine(model, page_size=4, quantization=quantization)
    engine.max_rows = max_rows
    feeds, expected = [], []
    for i, side in enumerate([{7: 2, 8: -1, 9: -1}, {}, {7: 0}]):
        tokens, chain = random_tokens(5 + i, i), [1, 2, 3, 4]
        parents = [-1, 0, 1, 2, *side.values()] if side else None
        tree = {"drafts": [*chain, *side], "num_logits": 5 + len(side), "parents": parents}
        feeds.append(whole(i, tokens, **tree))
        expected.append(fresh_logits(engine, tokens + chain, 5))
        expected += [
            fresh_logits(engine, [*tokens, *chain[: p + 1], t], 1) for t, p in side.items()
        ]
    assert_same_logits(engine, engine.forward(feeds), torch.cat(expected))
    assert [engine.num_cached(i) for i in range(3)] == [9, 10, 11]


@pytest.mark.parametrize("config", [{}, {"family": "mistral", "sliding_window": 3}])
def test_each_node_of_a_random_tree_gets_the_logits_of_its_chain(tmp_path, config):
    model, rng = tiny_checkpoint(tmp_path, **config), random.Random(0)
    plain = native_engine(model)
    for page_size, max_rows in ((4, 7), (16, 512)):
        engine = native_engine(model, page_size=page_size)
        engine.max_rows = max_rows
        feeds, expected = [], []
        for i, size in enumerate((16, 6, 64)):
            tokens, drafts = random_tokens(rng.randrange(1, 35), i), random_tokens(size, size)
            parents = random_parents(rng, rng.randrange(1, 6), size)
            feeds.append(tree_feed(i, tokens, drafts, parents))
            chains = ([drafts[n] for n in lineage(parents, node)] for node in range(-1, size))
            expected += [fresh_logits(plain, tokens + chain, 1) for chain in chains]
        assert_same_logits(engine, engine.forward(feeds), torch.cat(expected))


@pytest.mark.parametrize("cached_drafts", [1, 2])
def test_side_drafts_run_again_beside_a_chain_that_is_cached(model, cached_drafts):
    engine, tokens, drafts, parents = (
        native_engine(model),
        [5, 6],
        [1, 2, 3, 4, 7],
        [-1, 0, -1, 2, 1],
    )
    first = engine.forward([tree_feed(0, tokens, drafts, parents)])
    engine.cache.truncate(0, len(tokens) + cached_drafts)
    again = engine.forward([tree_feed(0, tokens, drafts, parents, num_logits=5 - cached_drafts)])
    assert_same_logits(engine, again, first[1 + cached_drafts :])


def test_a_side_draft_beyond_the_longest_sequence_is_refused(model):
    engine = native_engine(model)
    tokens = random_tokens(engine.max_seq_len - 1)
    with pytest.raises(RequestError, match=f"position {engine.max_seq_len}"):
        engine.forward([tree_feed(0, tokens, [1, 2, 3], [-1, -1, 1])])


@pytest.mark.parametrize("side_rows", [[(4, 0, -1)], [(1, 0, 0)], [(1, 0, -1), (3, 0, 0)]])
def test_a_side_row_must_follow_its_parent(side_rows):
    span = Span(1, [5, 6], None, 0, array("i", [0]), side_rows)
    with pytest.raises(ValueError, match="cannot have the parent"):
        flatten_spans([span], 256, torch.device("cpu"))


def test_a_kept_side_draft_leaves_no_refused_draft_in_the_cache(model):
    engine, tokens = native_engine(model), [5, 6]
    engine.forward([whole(0, tokens, drafts=[1, 2, 9], num_logits=4, parents=[-1, 0, 0])])
    tokens += [1, 9, 4]
    engine.truncate(0, len(tokens) - 1)
    assert engine.num_cached(0) == 3


@pytest.mark.parametrize(
    ("token", "parents", "message"),
    [(0, [-1, 1], "earlier draft"), (0, [-1, -2], "earlier draft"), (999, [-1, -1], "999")],
)
def test_a_bad_side_draft_is_refused(model, token, parents, message):
    feed = whole(0, [1], drafts=[2, token], num_logits=3, parents=parents)
    with pytest.raises(ValueError, match=message):
        native_engine(model).forward([feed])


def test_any_mix_of_sharing_rollback_and_eviction_keeps_the_logits(model):
    engine, plain = native_engine(model, page_size=4, kv_cache_tokens=48), native_engine(model)
    rng, stem = random.Random(0), random_tokens(20)
    texts, refusals, hits = {}, 0, 0
    for _ in range(250):
        feeds = []
        for request_id in rng.sample(range(5), rng.randint(1, 3)):
            tokens = texts.get(request_id) or stem
            kept = rng.choice([0, rng.randrange(len(tokens)), len(tokens) - 1])
            engine.truncate(request_id, kept)
            tokens = texts[request_id] = (tokens[:kept] or stem[: rng.randint(1, 20)])[:30]
            engine.truncate(request_id, len(tokens))
            tokens += rng.choices([1, 2], k=rng.randint(1, 5))
            drafts = rng.choices([1, 2], k=rng.randint(0, 3))
            feeds.append(whole(request_id, tokens, drafts=drafts, num_logits=len(drafts) + 1))
        before = sum(engine.num_cached(feed.request_id) for feed in feeds)
        if not all(engine.reserve(feed) for feed in feeds):
            refusals += 1
            for feed in feeds:
                engine.free(feed.request_id)
            continue
        hits += sum(engine.num_cached(feed.request_id) for feed in feeds) > before
        expected = [fresh_logits(plain, feed.missing(0), feed.num_logits) for feed in feeds]
        assert_same_logits(engine, engine.forward(feeds), torch.cat(expected))
    assert refusals > 5 and hits > 20
    for request_id in texts:
        engine.free(request_id)
    assert engine.cache_usage == 0


def test_a_repeated_long_prompt_runs_at_most_one_page_again(model):
    engine, tokens = native_engine(model), random_tokens(1000)
    passes = count_rows(engine)
    first = engine.forward([whole(0, tokens)])
    engine.free(0)
    assert_same_logits(engine, engine.forward([whole(1, tokens)]), first)
    assert passes == [(512, 0), (488, 1), (8, 1)]


def test_a_cut_within_a_shared_page_leaves_the_other_request_unharmed(model):
    engine, tokens = native_engine(model, page_size=4), random_tokens(13)
    engine.forward([whole(0, tokens[:12])])
    engine.forward([whole(1, tokens)])
    engine.truncate(1, 6)
    assert engine.num_cached(1) == 4
    other = tokens[:6] + random_tokens(5, seed=1)
    assert_same_logits(engine, engine.forward([whole(1, other)]), fresh_logits(engine, other, 1))
    assert_same_logits(engine, engine.forward([whole(0, tokens)]), fresh_logits(engine, tokens, 1))


def test_long_passes_run_in_parts_with_the_same_logits(model):
    engine = native_engine(model)
    texts = [random_tokens(length, seed=length) for length in (14, 3, 20, 5)]
    wanted = (9, 0, 20, 1)
    expected = [fresh_logits(engine, t, n) for t, n in zip(texts, wanted, strict=True) if n]
    engine.max_rows, passes = 7, count_rows(engine)
    feeds = [whole(i, texts[i], num_logits=wanted[i]) for i in range(4)]
    assert_same_logits(engine, engine.forward(feeds), torch.cat(expected))
    assert [rows for rows, _ in passes] == [7] * 6


def test_drafts_in_a_tensor_are_fed_one_by_one_like_those_in_a_list(model):
    engine, tokens, drafts = native_engine(model), random_tokens(9), torch.tensor([5, 6, 7])
    rows = [engine.forward([whole(0, tokens, drafts=drafts[:k])]) for k in range(4)]
    assert_same_logits(engine, torch.cat(rows), fresh_logits(engine, [*tokens, 5, 6, 7], 4))


def test_drafts_that_the_host_has_not_seen_land_in_their_rows_and_in_range():
    spans = [
        Span(3, [10, 11], torch.tensor([12, 999, 14]), 4, array("i", [4, 2])),
        Span(0, [20], None, 1, array("i", [7])),
    ]
    first, second = (flatten_spans(g, 100, torch.device("cpu")) for g in group_spans(spans, 3))
    assert (first[0].tolist(), first[2].tolist()) == ([10, 11, 12], [1, 2])
    token_ids, batch, logit_rows = second
    assert (token_ids.tolist(), logit_rows.tolist()) == ([99, 14, 20], [0, 1, 2])
    assert (batch.positions.tolist(), batch.row_starts.tolist()) == ([6, 7, 0], [0, 2, 3])
    assert (batch.page_table.tolist(), batch.max_rows) == ([[4, 2], [7, 0]], 2)


def test_index_arrays_travel_in_one_aligned_buffer():
    arrays = [array("i", [1, 2, 3]), array("q"), array("q", [2**40]), array("i", [-1])]
    tensors = copy_together(arrays, torch.device("cpu"))
    assert [tensor.tolist() for tensor in tensors] == [values.tolist() for values in arrays]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    assert all(tensor.storage_offset() * tensor.itemsize % 16 == 0 for tensor in tensors)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_logits_for_drafts_that_stay_on_it(model):
    tokens, logits = random_tokens(21), []
    for device in ("cpu", "cuda"):
        engine = native_engine(model, device=device, kv_cache_tokens=64)
        drafts = torch.tensor([5, 6, 7], device=device)
        passes = [
            [whole(0, tokens)],
            [whole(0, tokens, drafts=drafts[:1])],
            [whole(1, tokens, drafts=drafts, num_logits=4), whole(0, tokens, drafts=drafts)],
        ]
        logits.append(torch.cat([engine.forward(feeds) for feeds in passes]).cpu())
    torch.testing.assert_close(*logits, rtol=0, atol=0.05)


def test_a_pass_without_logits_or_without_feeds_returns_no_rows(model):
    engine = native_engine(model)
    assert engine.forward([]).shape == (0, 258)
    for _ in range(2):
        assert engine.forward([whole(0, [1, 2], num_logits=0)]).shape == (0, 258)
    assert engine.num_cached(0) == 2


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (whole(2, [1, 258]), RequestError, "token id 258"),
        (whole(2, [1], drafts=[-1]), RequestError, "token id -1"),
        (whole(2, [1], drafts=torch.tensor([300])), RequestError, "token id 300"),
        (whole(2, [2**70] * 9), RequestError, "token id"),
        (whole(2, [1] * 33), RequestError, "limit of 32"),
        (whole(2, [1] * 25), SpecstepError, "kv_cache_tokens"),
        (whole(2, []), ValueError, "wants logits"),
        (whole(0, [1, 2, 3]), ValueError, "truncate it first"),
        (whole(1, [4]), ValueError, "same request_id"),
        (Feed(2, [1], 2), ValueError, "num_tokens"),
    ],
)
def test_a_bad_feed_is_named_and_changes_nothing(model, bad, error, message):
    engine = native_engine(model, page_size=4, kv_cache_tokens=32)
    engine.forward([whole(0, [1, 2, 3])])
    with pytest.raises(error, match=message):
        engine.forward([whole(1, [4, 5]), bad])
    assert [engine.num_cached(i) for i in range(3)] == [3, 0, 0]
    assert engine.cache_usage == 1 / 8


def test_reserved_room_stops_at_the_context_limit_and_comes_back(model):
    engine = native_engine(model, page_size=4, kv_cache_tokens=32, max_seq_len=16)
    assert isinstance(engine, BoundedCache)
    assert not engine.reserve(whole(0, [1] * 17))
    assert engine.reserve(whole(0, [1] * 3), 100)
    assert engine.cache_usage == 0.5
    engine.forward([whole(0, [1] * 3)])
    engine.truncate(0, 3)
    assert engine.cache_usage == 1 / 8


def scored(row):
    return set(row.isfinite().nonzero().flatten().tolist())
