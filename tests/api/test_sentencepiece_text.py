"""Every text feature from end to end, over a tokenizer of Llama 2's and Mistral's kind."""

import json
import re

import pytest

from specstep import LLM, GuidedDecodingParams, SamplingParams
from support.checkpoints import perturbed_checkpoint
from support.pairs import visible
from support.sentencepiece import IDS, says, sentencepiece_checkpoint, spelt

PROMPTS = ["a", "a 猫", "🙂", "a</s>", "[INST] a[/INST]", "a ", "a\n", "猫</s></s>"]


@pytest.fixture(scope="module", params=[False, True], ids=["metaspace", "legacy"])
def llm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    target = sentencepiece_checkpoint(folder / "target", request.param)
    draft = perturbed_checkpoint(target, folder / "draft", 0.05)
    with LLM(target, draft=draft, draft_len=3, kv_cache_tokens=2048) as llm:
        yield llm


def answer(llm, prompt, *names, **options):
    [result] = llm.generate(prompt, SamplingParams(logits_processor=says(*names), **options))
    return result.outputs[0]


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize(
    "names", [["▁no"], ["no"], ["▁", "▁no"], ["[INST]", "▁no"], [*spelt("猫🙂"), "▁no"]]
)
def test_prompt_and_text_join_to_the_tokenizers_own_decoding(llm, prompt, names):
    tokens, output = llm.tokenizer.encode(prompt), answer(llm, prompt, *names)
    before, whole = llm.tokenizer.batch_decode(
        [tokens, tokens + output.token_ids], skip_special_tokens=True
    )
    assert before + output.text == whole


@pytest.mark.parametrize("prompt", ["[INST]", "[INST][/INST]", [1]])
def test_the_first_space_is_kept_after_special_tokens_alone(llm, prompt):
    assert answer(llm, prompt, "▁no").text == " no"


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        (" no", "", 1),
        ("o猫", " n", 4),
        ("[INST]", " no猫", 5),
        ("猫[INST] a", " no", 6),
        ("猫 a", " no", 6),
        ("[INST] b", " no猫 a b", 8),
        ("INST", " no猫 a b", 8),
        ("[/INST]", " no猫 a b", 8),
    ],
)
def test_stop_strings_match_spaces_bytes_and_special_tokens(llm, stop, text, count):
    names = ["▁no", *spelt("猫"), "[INST]", "▁a", "▁b"]
    output = answer(llm, "猫", *names, stop=stop)
    assert (output.text, len(output.token_ids)) == (text, count)
    assert output.stop_reason == (stop if count < 8 else None)
    parts = llm.stream("猫", SamplingParams(logits_processor=says(*names), stop=stop))
    assert "".join(part.outputs[0].text for part in parts) == text


def test_a_cut_within_a_character_keeps_the_text_before_it(llm):
    output = answer(llm, "a", "▁no", *spelt("猫🙂"), max_tokens=6)
    assert re.fullmatch(" no猫\ufffd+", output.text) and output.finish_reason == "length"


def test_a_bad_word_is_banned_with_and_without_its_space(llm):
    allowed = [IDS[name] for name in ("▁no", "no", "▁a")]
    params = SamplingParams(temperature=9, seed=0, max_tokens=60, allowed_token_ids=allowed)
    assert "no" in llm.generate("a", params)[0].outputs[0].text
    [result] = llm.generate("a", SamplingParams(**vars(params) | {"bad_words": ["no"]}))
    assert result.outputs[0].text == " a" * 60


@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_text_has_the_grammars_form_after_any_prompt(llm, prompt):
    pytest.importorskip("llguidance")
    schema = {"properties": {"a": {"const": "猫 no"}}, "required": ["a"], "type": "object"}
    guides = [{"choice": [" no 猫", "no é"]}, {"json": schema | {"additionalProperties": False}}]
    for seed in range(3):
        choice, document = (
            llm.generate(prompt, SamplingParams(guided_decoding=guide, temperature=1, seed=seed))
            for guide in (GuidedDecodingParams(**fields) for fields in guides)
        )
        assert choice[0].outputs[0].text in (" no 猫", "no é")
        assert json.loads(document[0].outputs[0].text) == {"a": "猫 no"}


def test_streams_logprobs_and_plain_decoding_agree(llm):
    options = {
        "temperature": 1,
        "seed": 3,
        "max_tokens": 40,
        "logprobs": 2,
        "stop": ["é", "[INST]"],
    }
    results = llm.generate(PROMPTS, SamplingParams(**options))
    assert visible(results) == visible(
        llm.generate(PROMPTS, SamplingParams(draft_len=0, **options))
    )
    for prompt, result in zip(PROMPTS, results, strict=True):
        parts = llm.stream(prompt, SamplingParams(**options))
        assert "".join(part.outputs[0].text for part in parts) == result.outputs[0].text


def test_a_text_has_one_bos_and_so_has_a_chat(llm):
    [text] = llm.generate("a", SamplingParams(max_tokens=1))
    chat = llm.encode_chat([{"role": "user", "content": "a"}])
    assert text.prompt_token_ids.count(IDS["<s>"]) == chat.count(IDS["<s>"]) == 1
