"""A captured step gives the bits of the eager one, with every drafter and option."""

from functools import cache
from itertools import pairwise

import pytest
import torch

from specstep import (
    LLM,
    Drafter,
    GuidedDecodingParams,
    LlmRequest,
    ModelDrafter,
    PyExecutor,
    SamplingParams,
    TorchSampler,
    load_engine,
)
from specstep.core.token_hash import extend_hash
from specstep.ops.sampling import philox
from specstep.ops.sampling.interface import Entry, Filters, Flag, Table
from support.checkpoints import table_checkpoint
from support.engines import FunctionDrafter, make_sampler, run
from support.graphs import CpuRecorder, capturing
from support.heads import HEADS
from support.native import native_engine, on_thread_ranks, random_tokens
from support.pairs import visible
from support.step_options import DRAFTS, FEW, generate_all

pytestmark = pytest.mark.filterwarnings("error:specstep", "ignore:the target has kept")


def generate(llm):
    grammar = GuidedDecodingParams(regex="[bdf]{9,20}")
    return generate_all(llm, {"temperature": 2, "guided_decoding": grammar})


@cache
def plain_output(target):
    with LLM(target, device="cpu") as llm:
        return visible(generate(llm))


def assert_same_output(target, draft, options):
    expected = plain_output(target)
    settings = {"draft": draft, "max_batch_size": 6, "device": "cpu"} | options
    with capturing(), LLM(target, **settings) as llm:
        results = generate(llm)
        assert visible(results) == expected
        assert llm.engine.executor.graphs.steps
    assert any(r.speculation.accepted for r in results) == (options != DRAFTS["plain"])


@pytest.mark.parametrize("options", DRAFTS.values(), ids=DRAFTS)
def test_seeded_output_is_that_of_plain_eager_decoding(pair, options):
    assert_same_output(pair.target, pair.draft, options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("eagle3", "trees"), ("eagle1", "short of room"), ("mimo", "auto"), ("dspark", "trees")],
)
def test_the_same_with_heads(heads, kind, options):
    assert_same_output(heads(kind).target, heads(kind).draft, DRAFTS[options])


def make_executor(target, draft, size=None, ranks=None, **args):
    target = load_engine(target, device="cpu", communicator=ranks)
    sampler = TorchSampler(make_sampler(**args).args, ranks)
    engine = load_engine(draft, draft_for=target, quantization=None)
    return PyExecutor(target, sampler, ModelDrafter(engine, sampler, 3, size), max_num_tokens=24)


def steps_of(executor, requests):
    """Runs requests that arrive one by one, and keeps all that a step shows, by the tokens."""
    waiting, shown = list(requests), {}
    while waiting or executor.has_requests:
        if waiting and (executor.stats.steps % 3 == 0 or not executor.has_requests):
            executor.add_request(waiting.pop(0))
        for request in executor.step():
            if request.num_output_tokens:
                tensors = (request.py_draft_logits, request.py_target_probs)
                lists = [None if each is None else each.tolist() for each in tensors]
                shown[tuple(request.tokens)] = list(request.py_draft_tokens), lists
    return shown


def shared_prompts(**options):
    """Later requests find pages that captured steps have filled, and part ways after them."""
    params = [
        SamplingParams(temperature=2, seed=i, max_tokens=40, **FEW, **options) for i in range(3)
    ]
    prompts = [random_tokens(count, vocab=200) for count in (14, 1, 35)]
    return [
        LlmRequest(i, *each, cache_salt="")
        for i, each in enumerate(zip(prompts, params, strict=True))
    ]


@pytest.mark.parametrize(
    ("kind", "rule"),
    [("model", "rejection"), ("model", "block"), *((k, "coupled") for k in ("model", *HEADS))],
)
def test_each_step_has_the_eager_drafts_logits_and_probabilities(pair, heads, kind, rule):
    models = pair if kind == "model" else heads(kind)

    def run_twice(executor):
        first = shared_prompts(presence_penalty=0.5)
        shown = steps_of(executor, first)
        params = SamplingParams(max_tokens=6, **FEW)
        later = [LlmRequest(9, [*first[0].tokens[:32], 5], params, cache_salt="")]
        shown |= steps_of(executor, later)
        assert later[0].num_cached_tokens == 32
        return shown

    expected = run_twice(make_executor(models.target, models.draft, verification=rule))
    with capturing():
        executor = make_executor(models.target, models.draft, verification=rule)
    actual = run_twice(executor)
    assert actual == {tokens: expected[tokens] for tokens in actual} and executor.graphs.steps
    assert len(actual) >= len(expected) - 4  # A call that runs a prompt returns two steps as one.


@pytest.mark.parametrize("kind", ["model", "eagle3", "dflash"])
def test_a_draft_that_has_sat_out_catches_up(pair, heads, kind):
    models = pair if kind == "model" else heads(kind)

    eager = make_executor(models.target, models.draft)
    with capturing():
        executor = make_executor(models.target, models.draft)
    request, drafts = LlmRequest(0, [3, 4, 5], SamplingParams(max_tokens=70, **FEW)), {}
    executor.add_request(request)
    while executor.has_requests:
        vars(executor.scheduler.limits)["draft_len"] = 2 * (len(request.tokens) % 30 > 24)
        if executor.step() and request.py_draft_logits is not None:
            drafts[len(request.tokens) - request.last.num_accepted - 1] = request.py_draft_logits[0]

    assert max(drafts) > 50
    for length, logits in drafts.items():
        again = LlmRequest(length, request.tokens[: length - 1], SamplingParams(**FEW))
        eager.add_request(again)
        while again.num_output_tokens < 2:
            eager.step()
        assert torch.equal(again.py_draft_logits[0], logits)
        eager.abort(length)


@pytest.mark.parametrize(
    ("rule", "size"), [("rejection", None), ("rejection", 6), ("block", 6), ("coupled", 6)]
)
def test_replays_draw_fresh_numbers_from_the_targets_distribution(tmp_path, rule, size):
    p = torch.tensor([[0.1, 0.5, 0.4], [0.6, 0.1, 0.3], [0.3, 0.3, 0.4]])
    target = table_checkpoint(tmp_path / "target", p.log())
    draft = table_checkpoint(tmp_path / "draft", p.flip(1).log())
    with capturing():
        executor = make_executor(target, draft, size, verification=rule, max_num_sequences=128)
    requests = [LlmRequest(index, [0], SamplingParams(temperature=1)) for index in range(128)]
    for request in requests:
        executor.add_request(request)

    while sum(request.num_output_tokens for request in requests) < 128 * 60:
        executor.step()

    pairs = [3 * a + b for request in requests for a, b in pairwise(request.tokens)]
    counts = torch.tensor(pairs).bincount().view(3, 3)
    torch.testing.assert_close(counts / counts.sum(1, keepdim=True), p, atol=0.04, rtol=0)
    assert len({tuple(request.tokens) for request in requests}) == len(requests)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 3}])
def test_a_tree_grown_on_the_device_keeps_about_as_much_as_the_hosts(pair, options):
    def tokens_a_step(size):
        params = SamplingParams(max_tokens=50, **options)
        requests = [LlmRequest(i, random_tokens(4, i), params) for i in range(8)]
        run(make_executor(pair.target, pair.draft, size), requests)
        return 8 * 50 / sum(request.speculation.steps for request in requests)

    chain, on_host = tokens_a_step(None), tokens_a_step(12)
    with capturing():
        assert tokens_a_step(12) - chain > 0.7 * (on_host - chain) > 0


def test_a_step_is_two_replays_and_then_one_wait_for_the_step_before(pair):
    recorder = CpuRecorder(is_strict=True)
    with capturing(lambda: recorder):
        executor = make_executor(pair.target, pair.draft)
    params = SamplingParams(temperature=1, logprobs=1, repetition_penalty=1.1)
    request = LlmRequest(0, [1, 2, 3], params)
    executor.add_request(request)
    for _ in range(4):
        executor.step()
    recorder.log.clear()
    held = []

    for _ in range(5):
        executor.step()
        held.append((request._target_probs, request.py_draft_logits, request.last.num_accepted))
        held[-1] += (request.py_target_probs.clone(), request.py_draft_logits.clone())

    assert recorder.log == ["replay", "replay", "wait"] * 5
    assert request.num_pending == 4
    for read_probs, logits, _, probs_then, logits_then in held:  # Later replays change neither.
        assert torch.equal(read_probs(), probs_then) and torch.equal(logits, logits_then)


def test_an_abort_or_a_bad_request_leaves_the_others_as_they_are(pair):
    def outputs(is_disturbed):
        executor = make_executor(pair.target, pair.draft)
        good = SamplingParams(temperature=1, seed=0, max_tokens=20)
        stuck = SamplingParams(allowed_token_ids=[1], bad_words=["\x01" * 6], max_tokens=20)
        tokenizer = executor.engine.tokenizer
        requests = [
            LlmRequest(i, [9, 5 + i], params, tokenizer=tokenizer)
            for i, params in enumerate([good, stuck if is_disturbed else good, good, good])
        ]
        for request in requests:
            executor.add_request(request)
        for _ in range(3):
            executor.step()
        if is_disturbed:
            executor.abort(0)
        run(executor, [])
        return requests

    expected = outputs(False)
    with capturing():
        aborted, stuck, *others = outputs(True)
    assert aborted.tokens == expected[0].tokens[: len(aborted.tokens)] != expected[0].tokens
    assert (stuck.output_token_ids, stuck.finish_reason) == ([1] * 5, "error")
    assert [request.tokens for request in others] == [request.tokens for request in expected[2:]]


@pytest.mark.parametrize("rule", ["auto", "rejection"])
def test_a_processor_sees_each_output_token_once_and_in_order(pair, rule):
    seen = []
    params = SamplingParams(
        temperature=0.5, max_tokens=20, logits_processor=lambda tokens, _: seen.append(tokens)
    )
    with capturing():
        executor = make_executor(pair.target, pair.draft, 6, verification=rule)
    request = LlmRequest(0, [1, 2], params)
    run(executor, [request, LlmRequest(1, [3], SamplingParams(max_tokens=9))])
    assert seen == [request.tokens[:end] for end in range(2, 22)]
    assert request.speculation.accepted > 3


@pytest.mark.filterwarnings("ignore:at step")
@pytest.mark.parametrize("has_other_draft", [False, True])
def test_ranks_adopt_rank_0s_drafts_on_the_device(pair, has_other_draft):
    def work(ranks):
        sampler = TorchSampler(make_sampler(verification="auto").args, ranks)
        draft = pair.stranger if ranks and ranks.rank and has_other_draft else pair.draft
        drafter = ModelDrafter(native_engine(draft), sampler, 3, 6)
        target = native_engine(pair.target, **({"communicator": ranks} if ranks else {}))
        params = [SamplingParams(temperature=1, seed=seed, max_tokens=20) for seed in (1, None)]
        requests = [LlmRequest(index, [1, 2], each) for index, each in enumerate(params)]
        return run(PyExecutor(target, sampler, drafter), requests), sampler.rank_mismatches > 0

    with capturing():
        assert on_thread_ranks(2, work) == [(work(None)[0], has_other_draft)] * 2


def test_parts_that_need_python_keep_the_eager_step(pair):
    class Shorter(ModelDrafter):
        pass

    with capturing():
        target, draft, sampler = (
            native_engine(pair.target),
            native_engine(pair.draft),
            make_sampler(),
        )
        switched_off = load_engine(pair.target, cuda_graphs=False)
    drafters: list[Drafter] = [FunctionDrafter(lambda _: [1]), Shorter(draft, sampler, 2)]
    assert [PyExecutor(target, sampler, each).graphs for each in drafters] == [None, None]
    assert PyExecutor(switched_off, sampler).graphs is None
    draft.device = torch.device("meta")
    assert PyExecutor(target, sampler, ModelDrafter(draft, sampler, 2)).graphs is None


def test_the_devices_hashes_and_noise_are_the_hosts():
    tokens = torch.tensor([[5, 70, 200], [64, -1, -1]])
    hashes = philox.extend_hashes(torch.tensor([3, -9]), tokens)
    expected = [extend_hash(3, [5, 70, 200]), extend_hash(2**64 - 9, [64])]
    assert [each % 2**64 for each in hashes.tolist()] == expected

    entries = [Entry(Filters(), 0, flags=Flag.SEEDED * i, seed=7, context=9 + i) for i in range(2)]
    table, key, tokens = Table.pack(entries, torch.device("cpu")), torch.tensor([11]), tokens.abs()
    whole = philox.gumbels(table, key, torch.zeros(2).long(), tokens[:, :0], slice(1), 256)[:, 0]
    assert torch.equal(philox.gumbels_at(table, key, tokens), whole.gather(1, tokens))
