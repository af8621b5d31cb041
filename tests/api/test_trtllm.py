import math
import pickle
import sys

import pytest
import torch
import transformers

from specstep import LLM, ModelDrafter, SamplingParams, SpecstepError
from specstep.trtllm import TrtllmDrafter, TrtllmSampler
from support import trtllm_stand_ins
from support.engines import TableEngine, counting_table, make_sampler
from support.sampler_loop import frequencies
from support.trtllm_stand_ins import (
    FinishReason,
    LogprobMode,
    Request,
    output_of,
    run_executor_loop,
    sampling_config,
    scheduled,
)

COUNTING = counting_table(16)


@pytest.fixture
def sampler(monkeypatch):
    for name, module in trtllm_stand_ins.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    return TrtllmSampler(make_sampler())


def drafter_on(engine, k=4, **options):
    return TrtllmDrafter(lambda: ModelDrafter(engine, make_sampler(), k), k, **options)


def verify(sampler, logits, contexts=(), generations=(), ends=None):
    batch = scheduled(contexts, generations)
    sampler.update_requests(sampler.sample_async(batch, {"logits": logits}, ends))


def test_a_step_sets_every_field_that_the_executor_reads(sampler):
    sampled = sampling_config(temperature=1.0)
    drafted = Request(
        0, [1], sampled, py_draft_tokens=[2, 3, 9, 0], py_draft_tokens_effective_len=3
    )
    plain = Request(1, [7], py_draft_pages_allocated=4, py_num_draft_tokens_verified=4)

    verify(sampler, COUNTING[[1, 2, 3, 9, 0, 7, 0, 0]], generations=[drafted, plain])

    assert (output_of(drafted), output_of(plain)) == ([2, 3, 4], [8])
    assert (drafted.py_num_accepted_draft_tokens, drafted.py_rewind_len) == (2, 2)
    assert (plain.py_num_accepted_draft_tokens, plain.py_rewind_len) == (0, 0)
    assert drafted.py_decoding_iter == plain.py_decoding_iter == 1
    assert (drafted.py_num_draft_tokens_verified, plain.py_num_draft_tokens_verified) == (3, 0)


def test_context_rows_are_found_by_the_prefix_sum_and_unfinished_prompts_get_no_token(sampler):
    scored, chunked = Request(0, [1, 2, 3]), Request(1, [5, 6], context_remaining_length=1)
    running = Request(2, [9], py_draft_tokens=[10], py_draft_pages_allocated=1)

    verify(sampler, COUNTING[[1, 2, 3, 5, 9, 10]], [scored, chunked], [running], ends=[0, 3, 4])

    assert [output_of(r) for r in (scored, chunked, running)] == [[4], [], [10, 11]]
    assert chunked.py_decoding_iter == 0


@pytest.mark.parametrize(
    ("fields", "output", "reason"),
    [
        ({"py_end_id": 4}, [2, 3, 4], FinishReason.END_ID),
        ({"py_end_id": -1, "py_max_new_tokens": 4}, [2, 3, 4, 5], FinishReason.LENGTH),
        ({"py_stop_words_list": [[3, 4]]}, [2, 3, 4], FinishReason.STOP_WORDS),
        ({"py_stop_words_list": [[9], [4, 3], [5]]}, [2, 3, 4, 5], FinishReason.STOP_WORDS),
        ({"py_stop_words_list": [[4, 3], [1]]}, list(range(2, 10)), FinishReason.LENGTH),
        ({"py_stop_words_list": [[3]], "py_max_new_tokens": 2}, [2, 3], FinishReason.LENGTH),
    ],
)
def test_stops_apply_in_the_middle_of_a_block(sampler, fields, output, reason):
    request, engine = Request(0, [1], **fields), TableEngine(COUNTING)
    assert run_executor_loop([request], COUNTING, sampler, drafter_on(engine)) == [output]
    assert request._finish_reason == reason
    assert not engine.cached


@pytest.mark.parametrize(
    ("options", "fields", "output"),
    [
        ({"presence_penalty": 2.0}, {}, [1, 2, 0, 0]),
        ({"presence_penalty": 2.0, "prompt_ignore_length": 1}, {}, [0, 1, 2, 0]),
        ({"frequency_penalty": 0.6}, {}, [1, 0, 2, 1]),
        ({"min_p": 0.01}, {}, [0, 0, 0, 0]),
        ({"min_tokens": 2}, {"py_end_id": 0}, [1, 1, 0]),
        ({"min_tokens": 2}, {"py_end_id": -1, "py_original_end_id": 0}, [1, 1, 0, 0]),
        ({}, {"py_embedding_bias": torch.tensor([[0, 0, 5.0, 0]])}, [2, 2, 2, 2]),
        ({}, {"py_bad_words": [[0, 0], [1]]}, [2, 0, 2, 0]),
    ],
)
def test_options_mean_what_they_do_there(sampler, options, fields, output):
    logits = torch.tensor([[3, 2.5, 2.2, 0]]).expand(4, 4)
    request = Request(0, [0], sampling_config(**options), 4, **fields)
    drafter = drafter_on(TableEngine(logits))
    assert run_executor_loop([request], logits, sampler, drafter) == [output]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size_bans_what_transformers_does(sampler, size):
    table = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    ban, tokens = transformers.NoRepeatNGramLogitsProcessor(size), [1]
    for _ in range(14):
        tokens.append(int(ban(torch.tensor([tokens]), table[tokens[-1:]]).argmax()))
    request = Request(0, [1], py_max_new_tokens=14, py_no_repeat_ngram_size=size)
    drafter = drafter_on(TableEngine(table))
    assert run_executor_loop([request], table, sampler, drafter) == [tokens[1:]]


def test_logprobs_follow_the_mode_and_the_simple_format(sampler):
    logits = torch.tensor([[0.6, 0.4]]).log().expand(2, 2)
    fields = {"py_return_log_probs": True, "py_logprobs_simple_format": True, "py_bad_words": [[0]]}
    raw, processed = (
        Request(index, [0], py_max_new_tokens=2, py_logprobs_mode=mode, **fields)
        for index, mode in enumerate(LogprobMode)
    )
    run_executor_loop([raw, processed], logits, sampler, TrtllmDrafter("ngram"))
    assert raw.py_result.log_probs == pytest.approx([math.log(0.4)] * 2)
    assert processed.py_result.log_probs == pytest.approx([0, 0], abs=1e-6)


def test_logprobs_come_for_every_token_kept(sampler):
    logits = torch.tensor([[0.6, 0.4]]).log().expand(2, 2)
    request = Request(0, [1], py_max_new_tokens=3, py_return_log_probs=True, py_num_logprobs=2)
    run_executor_loop([request], logits, sampler, TrtllmDrafter("ngram"))
    rows = [
        [(t, round(v.logprob, 3), v.rank) for t, v in r.items()]
        for r in request.py_result.log_probs
    ]
    assert rows == [[(0, -0.511, 1), (1, -0.916, 2)]] * 3


def test_a_request_that_cannot_be_sampled_is_cancelled_alone(sampler, caplog):
    requests = [Request(0, [1], py_beam_width=2), Request(1, [2]), Request(2, [3])]
    logits = COUNTING[[1, 2, 3]]
    logits[1, 0] = math.nan

    verify(sampler, logits, generations=requests)

    assert [r._finish_reason for r in requests] == [FinishReason.CANCELLED] * 2 + [None]
    assert [output_of(r) for r in requests] == [[], [], [4]]
    assert "beam_width must be 1" in caplog.text and "NaN" in caplog.text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"py_beam_width": 2}, "beam_width"),
        ({"sampling_config": sampling_config(top_p_decay=0.9)}, "top_p_decay"),
        ({"sampling_config": sampling_config(top_p=2.0)}, "top_p"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused_on_admission(sampler, fields, name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        sampler.validate_request(Request(0, [1], **fields))


def test_a_released_request_leaves_nothing_to_the_next_with_its_id(sampler):
    biased = Request(0, [1], py_embedding_bias=99 * torch.eye(16)[5])
    successor = Request(0, [1, 5])
    verify(sampler, COUNTING[[1]], [biased])
    sampler.release_request(biased)
    verify(sampler, COUNTING[[5]], [successor])
    assert (output_of(biased), output_of(successor)) == ([5], [6])


def test_drafts_that_end_early_and_are_padded_leave_the_distribution_alone(sampler):
    target, draft = torch.tensor([[0.1, 0.5, 0.4], [0.5, 0.1, 0.4]]).log()
    config = sampling_config(temperature=1.0)
    requests = [Request(index, [0], config, 5, py_end_id=2) for index in range(3000)]

    outputs = run_executor_loop(
        requests, target.expand(3, 3), sampler, drafter_on(TableEngine(draft), 3)
    )

    for position in (1, 2):
        tokens = [output[position] for output in outputs if len(output) > position]
        assert frequencies(tokens, 3) == pytest.approx([0.1, 0.5, 0.4], abs=0.04)


def test_the_drafter_pads_and_says_how_many_drafts_are_real():
    short, long = Request(0, [1], py_max_new_tokens=3), Request(1, [1])
    off, past_the_target = Request(2, [1], py_disable_speculative_decoding=True), Request(3, [10])
    batch = scheduled(generations=[short, long, off, past_the_target])
    drafter = drafter_on(TableEngine(COUNTING), vocab_size=12)

    drafter.prepare_draft_tokens(batch, None)
    drafter.pad_draft_tokens_for_cuda_graph(batch, None)

    assert [
        (r.py_draft_tokens, r.py_draft_tokens_effective_len) for r in batch.generation_requests
    ] == [
        ([2, 3, 0, 0], 2),
        ([2, 3, 4, 5], 4),
        ([0, 0, 0, 0], 0),
        ([11, 0, 0, 0], 1),
    ]


def test_the_draft_cache_follows_refusals_and_steps_without_drafts(sampler):
    engine = TableEngine(COUNTING.where(torch.arange(16)[:, None] % 3 > 0, counting_table(16, 2)))
    requests = [Request(index, [index], py_max_new_tokens=30) for index in range(3)]
    outputs = run_executor_loop(
        requests, COUNTING, sampler, drafter_on(engine), {2, 5, 6}.__contains__
    )
    assert outputs == [[(start + i) % 16 for i in range(1, 31)] for start in range(3)]
    assert all(request.py_decoding_iter < 18 for request in requests)


def test_a_model_drafter_pickles_without_its_weights_and_drafts_the_models_text(
    sampler, pair, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    drafter = TrtllmDrafter(pair.target, 3, kv_cache_tokens=64)
    drafter.prepare_resources(scheduled())
    data = pickle.dumps(drafter.decoding_config())
    config, request = pickle.loads(data), Request(0, [5, 6, 7])

    config.drafter.prepare_draft_tokens(scheduled(generations=[request]), None)

    assert len(data) < 2000 and config.resource_manager is config.drafter
    with LLM(pair.target) as llm:
        [result] = llm.generate([[5, 6, 7]], SamplingParams(max_tokens=3, ignore_eos=True))
    assert request.py_draft_tokens == result.outputs[0].token_ids


def test_a_token_that_the_draft_lacks_stops_no_drafting(pair, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    drafter = TrtllmDrafter(pair.target, 3, kv_cache_tokens=64)
    unknown, known = Request(0, [5, 100_000, 7]), Request(1, [5, 6, 7])

    drafter.prepare_draft_tokens(scheduled(generations=[unknown, known]))

    assert unknown.py_draft_tokens_effective_len == known.py_draft_tokens_effective_len == 3


def test_a_missing_library_and_bad_arguments_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm.bindings.executor", None)
    with pytest.raises(SpecstepError, match="needs tensorrt_llm"):
        TrtllmSampler(make_sampler())
    with pytest.raises(ValueError, match="max_draft_len must be"):
        TrtllmDrafter("ngram", 0)
    with pytest.raises(ValueError, match="draft must be"):
        TrtllmDrafter(None)


def test_the_real_librarys_requests_and_configs_fit(pair):
    library = pytest.importorskip("tensorrt_llm")
    from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, SamplingConfig
    from tensorrt_llm.llmapi import NGramDecodingConfig

    request = LlmRequest(
        request_id=1,
        max_new_tokens=3,
        input_tokens=[1, 2, 3, 4, 1],
        sampling_config=SamplingConfig(library.SamplingParams()._get_sampling_config()),
        is_streaming=False,
        seq_slot=0,
    )
    drafter = TrtllmDrafter("ngram", 2).decoding_config().drafter
    drafter.prepare_draft_tokens(scheduled(generations=[request]))
    request.py_draft_pages_allocated = 2
    verify(TrtllmSampler(make_sampler()), COUNTING[[1, 2, 3]], generations=[request])

    assert output_of(request) == [2, 3, 4]
    assert request.state == library.bindings.LlmRequestState.GENERATION_COMPLETE
    with LLM(pair.target, speculative_config=NGramDecodingConfig(max_draft_len=2)) as llm:
        assert llm.generate([[1, 2, 1, 2]], SamplingParams(max_tokens=8))[0].speculation.drafted
