import asyncio
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from specstep import LLM, ModelLoadError, SamplingParams, SpecstepError
from support.engines import FunctionDrafter
from support.pairs import is_idle, visible

PARAMS = SamplingParams(max_tokens=24, temperature=1, seed=1, logprobs=1, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True)
PROMPTS = ["one", "two two", "three", "four!"]


@pytest.fixture(scope="module")
def llm(pair):
    with LLM(pair.target, draft=pair.draft, draft_len=3) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(llm):
    return visible(llm.generate(PROMPTS, PARAMS))


def joined(parts):
    outputs = [part.outputs[0] for part in parts]
    assert [part.finished for part in parts] == [False] * (len(parts) - 1) + [True]
    return (
        [token for output in outputs for token in output.token_ids],
        "".join(output.text for output in outputs),
        [entry for output in outputs for entry in output.logprobs],
        outputs[-1].finish_reason,
        None,
    )


def test_text_and_token_ids_are_the_same_prompt(llm, expected):
    assert visible(llm.generate(list(b"one"), PARAMS)) == expected[:1]
    assert visible(llm.generate("one", params=PARAMS)) == expected[:1]
    assert visible(llm.generate("one", sampling_params=PARAMS)) == expected[:1]
    assert expected[0][1] == llm.tokenizer.decode(expected[0][0], skip_special_tokens=True)
    assert llm.generate([]) == []


def test_chat_applies_the_template(llm):
    [result] = llm.chat([[{"role": "user", "content": "hi"}]], PARAMS)
    prompt = llm.tokenizer.decode(result.prompt_token_ids)
    assert prompt == "<|start|>user\nhi<|end|><|start|>assistant\n"


def test_text_parts_are_joined_by_line_breaks_and_other_parts_are_refused(llm):
    def encode(content):
        return llm.encode_chat([{"role": "user", "content": content}])

    assert encode([{"type": "text", "text": text} for text in "ab"]) == encode("a\nb")
    for content in ([{"type": "image_url", "text": "a"}], [{"type": "text"}], ["a"], None):
        with pytest.raises(ValueError, match="content must be a string or a list of parts"):
            encode(content)


def test_samples_share_one_encoding_of_their_bad_words_and_prediction(llm, monkeypatch):
    texts, encode = [], llm.tokenizer.encode
    monkeypatch.setattr(llm.tokenizer, "encode", lambda t, **k: texts.append(t) or encode(t, **k))
    params = SamplingParams(
        n=3, max_tokens=2, bad_words=["a"], prediction="bb", logit_bias={97: 90, 98: 60}
    )
    [result] = llm.generate([[5]], params)
    assert sorted(texts) == ["\n", "\na", " a", "a", "bb"]
    assert [output.text for output in result.outputs] == ["bb"] * 3
    requests = llm.engine.jobs.create([5], params, streams=False).requests
    assert [request.prediction_ids for request in requests] == [(98, 98)] * 3


def test_a_stream_joins_to_the_whole_result(llm, expected):
    assert joined(list(llm.stream(PROMPTS[0], PARAMS))) == expected[0]


def test_closing_a_stream_frees_its_request(llm):
    stream = llm.stream("one", ENDLESS)
    next(stream), next(stream)
    stream.close()
    assert is_idle(llm)


def test_threads_share_one_llm(llm, expected):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: llm.generate(prompt, PARAMS)[0], PROMPTS)
    assert visible(results) == expected


def test_async_calls_run_together_and_a_cancelled_one_is_freed(llm, expected):
    async def collect(stream):
        return [part async for part in stream]

    async def main():
        endless = asyncio.create_task(llm.generate_async("zero", ENDLESS))
        *results, parts = await asyncio.gather(
            *(llm.generate_async(prompt, PARAMS) for prompt in PROMPTS[1:]),
            collect(llm.stream_async(PROMPTS[0], PARAMS)),
        )
        endless.cancel()
        await asyncio.wait([endless])
        return [joined(parts), *visible(results)]

    assert asyncio.run(main()) == expected
    llm.generate("after", PARAMS)
    assert is_idle(llm)


def test_async_calls_go_on_in_a_thread_that_outlives_the_main_one(llm, expected, monkeypatch):
    ended = threading.Thread()
    monkeypatch.setattr(threading, "main_thread", lambda: ended)
    call = asyncio.wait_for(llm.generate_async(PROMPTS[0], PARAMS), timeout=20)
    assert visible([asyncio.run(call)]) == expected[:1]


def test_finished_requests_hold_no_logits_while_the_rest_of_the_call_runs(pair):
    seen, held = weakref.WeakSet(), []

    def look(request):
        seen.add(request)
        held.extend(other.py_target_probs is not None for other in seen if other.is_finished)

    with LLM(pair.target, draft=FunctionDrafter(look), draft_len=2, max_batch_size=1) as llm:
        llm.generate(PROMPTS, PARAMS)
    assert held and not any(held)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        ("x" * 3000, {}, "3000 tokens.* limit of 2048"),
        ("x" * 10**6, {}, "1000000 characters"),
        ("\ud800", {}, "valid Unicode"),
        ([1, 258], {}, "token id 258 in the prompt is out of range"),
        ([1, -1], {}, "token id in the prompt"),
        (None, {}, "the prompt must be"),
        ("x", {"logit_bias": {999: 1}}, "token id 999 in logit_bias"),
    ],
    ids=range(9),
)
def test_a_bad_prompt_is_named_before_anything_runs(llm, prompt, options, message):
    steps = llm.engine.executor.stats.steps
    with pytest.raises(ValueError, match=rf"prompts\[1\]: .*{message}"):
        llm.generate(["fine", prompt], [PARAMS, SamplingParams(**options)])
    assert is_idle(llm) and llm.engine.executor.stats.steps == steps


@pytest.mark.parametrize(
    "options",
    [
        {"draft": 3},
        {"draft_len": "many"},
        {"draft_len": -1},
        {"verification": "hope"},
        {"quantization": "int3"},
        {"max_batch_size": 0},
        {"kv_cache_tokens": 0},
        {"device": "abacus"},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(pair, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LLM(pair.target, **options)


def test_a_missing_draft_is_refused(pair, tmp_path):
    with pytest.raises(ModelLoadError, match="nowhere"):
        LLM(pair.target, draft=tmp_path / "nowhere")


def test_an_interrupt_frees_everything_and_leaves_the_llm_usable(pair, expected):
    def interrupt(request):
        raise KeyboardInterrupt

    drafter = FunctionDrafter(interrupt)
    with LLM(pair.target, draft=drafter, draft_len=2, max_batch_size=2) as llm:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, PARAMS)
        assert is_idle(llm)
        drafter.function = lambda request: [1]
        assert visible(llm.generate(PROMPTS, PARAMS)) == expected
    with pytest.raises(SpecstepError, match="shut down"):
        llm.generate("late")


@pytest.mark.parametrize(("presses", "steps"), [(1, 2), (2, 1)])
def test_ctrl_c_lets_the_step_end_unless_it_is_pressed_twice(pair, presses, steps):
    def press(request):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with LLM(pair.target, draft=FunctionDrafter(press), draft_len=2) as llm:
            with pytest.raises(KeyboardInterrupt):
                llm.generate("one", PARAMS)
            assert is_idle(llm) and llm.engine.executor.stats.steps == steps
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_embedding_the_sampler_and_drafter_imports_nothing_heavy():
    code = """
import sys
from specstep import LlmRequest, ModelDrafter, ModelEngine, NGramDrafter, TorchSampler
print(*{"transformers", "mpi4py", "fastapi", "specstep.executor"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "ab"),
        ({"skip_special_tokens": False}, "a<|start|>b"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<|start|>b<|end|>"),
        ({"skip_special_tokens": False, "stop": "|start"}, "a<"),
        ({"stop": "a<|start|>b", "include_stop_str_in_output": True}, "ab"),
    ],
)
def test_special_tokens_are_in_the_text_on_request(llm, options, text):
    def script(tokens, logits):
        logits[llm.tokenizer.encode("a<|start|>b<|end|>")[len(tokens) - 1]] += 1000

    [result] = llm.generate("x", SamplingParams(logits_processor=script, **options))
    assert result.outputs[0].text == text


@pytest.mark.parametrize(("asked", "kept"), [(5, 5), (-1, 2048 - 8)])
def test_a_truncated_prompt_is_answered_as_its_last_tokens(llm, asked, kept):
    text = "a long prompt, é " * 50_000
    tokens = list(text.encode())[-3000:]
    [plain] = llm.generate(tokens[-kept:], SamplingParams(max_tokens=8))
    params = SamplingParams(max_tokens=8, truncate_prompt_tokens=asked)
    for result in llm.generate([text, tokens], params):
        assert (result.prompt, result.prompt_token_ids) == (None, tokens[-kept:])
        assert visible([result]) == visible([plain])


def test_a_result_counts_the_tokens_that_were_cached(llm):
    def cached(salt):
        params = SamplingParams(max_tokens=1, n=2)
        return llm.generate("cached " * 20, params, cache_salt=salt)[0].num_cached_tokens

    first, again, other = map(cached, "aab")
    assert first == other == 0 and 100 < again < 140
