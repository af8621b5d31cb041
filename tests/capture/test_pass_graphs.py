"""The graphs' buffers and padding, on the CPU, with a recorder that repeats the pass itself."""

import pytest
import torch

from specstep.core.feed import Feed
from specstep.models.graphs import Bucket
from support.checkpoints import tiny_checkpoint
from support.graphs import CpuRecorder, capturing
from support.native import assert_same_logits, native_engine, on_thread_ranks, random_tokens
from support.trees import tree_feed


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


def graphed_engine(model, recorder=CpuRecorder):
    with capturing(recorder):
        return native_engine(model, kv_cache_tokens=512)


def run_passes(engine, passes):
    """Each pass is the number of new tokens for each request; all of them get logits."""
    results = []
    for counts in passes:
        feeds = [
            Feed(id_, random_tokens(200, id_), engine.num_cached(id_) + count, num_logits=count)
            for id_, count in enumerate(counts)
            if count
        ]
        results.append(engine.forward(feeds))
    return results


def test_padded_passes_give_the_same_logits_and_never_overwrite_earlier_ones(model):
    passes = [(5, 5, 5, 5), (1, 2, 1, 1), (0, 1, 1, 1), (40, 1), (1,), (0, 3), (9, 0, 1), (1,)]
    plain, graphed = native_engine(model), graphed_engine(model)

    actual, expected = (torch.cat(run_passes(engine, passes)) for engine in (graphed, plain))

    assert_same_logits(plain, actual, expected)
    assert set(graphed.run_decoder.replays) == {
        Bucket(32, 4, 16),
        Bucket(8, 4, 16),
        Bucket(8, 1, 16),
        Bucket(16, 2, 16),
    }


def test_a_pass_with_side_drafts_runs_outside_the_graphs(model):
    feed = tree_feed(0, [5, 6], [1, 2, 3], [-1, -1, 1])
    plain, graphed = native_engine(model), graphed_engine(model)

    assert_same_logits(plain, graphed.forward([feed]), plain.forward([feed]))
    assert not graphed.run_decoder.replays


def test_padding_writes_to_no_page(model):
    engine = graphed_engine(model)
    run_passes(engine, [(2, 2, 2, 2)])
    keys = engine.decoder.caches[0].keys.zero_()

    run_passes(engine, [(1, 1, 1)])

    per_token = keys.shape[1] * keys.shape[2] // engine.cache.page_size
    assert keys.count_nonzero() == 3 * per_token


class Refusing(CpuRecorder):
    def record(self, run):
        raise RuntimeError("operation not permitted")


class Forgetting(CpuRecorder):
    def record(self, run):
        return lambda: None


@pytest.mark.parametrize("recorder", [Refusing, Forgetting])
def test_a_bad_graph_warns_once_and_the_passes_still_run(model, recorder):
    plain, passes = native_engine(model), [(3,), (2,), (12,)]

    with pytest.warns(RuntimeWarning, match="cannot use a CUDA graph") as caught:
        actual = run_passes(graphed_engine(model, recorder), passes)

    assert len(caught) == 1
    assert_same_logits(plain, torch.cat(actual), torch.cat(run_passes(plain, passes)))


def test_a_split_models_passes_are_captured_with_their_gathers(model):
    passes = [(5, 3), (1, 1), (2, 1)]

    def work(ranks):
        engine = native_engine(model, communicator=ranks)
        return torch.cat(run_passes(engine, passes)), engine.recorder.log.count("replay")

    with capturing():
        results = on_thread_ranks(2, work)

    expected = torch.cat(run_passes(native_engine(model), passes))
    assert all(torch.equal(logits, expected) and replays == 3 for logits, replays in results)
