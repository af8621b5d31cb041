import json
import random
import re
import sys

import pytest
import torch

from specstep import LLM, GrammarCompiler, RequestError, SamplingParams
from specstep import GuidedDecodingParams as Guide
from specstep.core.grammar import GRAMMAR_LIMIT
from support.checkpoints import EOS_ID, table_checkpoint
from support.engines import FunctionDrafter
from support.pairs import is_idle, visible

pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "b": {"enum": ["é", 1]}},
    "required": ["n", "b"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(pair):
    with LLM(pair.target, draft=pair.draft, draft_len=3) as llm:
        yield llm


def run(llm, guide, prompt="a", **options):
    [result] = llm.generate([prompt], SamplingParams(guided_decoding=guide, **options))
    return result.outputs[0]


@pytest.mark.parametrize(
    ("guide", "fits"),
    [
        (Guide(json=SCHEMA), lambda text: json.loads(text)["b"] in ("é", 1)),
        (Guide(json="\ufeff" + json.dumps(SCHEMA)), lambda text: json.loads(text)["n"] < 100),
        (Guide(regex=r"\d{3}/[a-f]{2,9}"), re.compile("[0-9]{3}/[a-f]{2,9}").fullmatch),
        (Guide(choice=["a.b", 'q"\\\n', "猫🙂"]), ["a.b", 'q"\\\n', "猫🙂"].__contains__),
    ],
)
def test_every_sample_has_the_form_and_equals_plain_decoding(llm, guide, fits):
    options = {"guided_decoding": guide, "n": 4, "seed": 3, "temperature": 1, "logprobs": 1}
    [result] = llm.generate(["x"], SamplingParams(**options))
    assert all(fits(out.text) and out.finish_reason == "stop" for out in result.outputs)
    assert result.speculation.accepted > 0
    assert visible([result]) == visible(llm.generate(["x"], SamplingParams(**options, draft_len=0)))
    assert is_idle(llm)


def test_json_object_gives_an_object(llm):
    output = run(llm, Guide(json_object=True), logit_bias={ord("}"): 100})
    assert json.loads(output.text) == {}


@pytest.mark.parametrize("own_drafter", [False, True])
@pytest.mark.parametrize("pattern", ["(ab)+", "aac(ab)+"])
def test_models_that_prefer_illegal_tokens_obey_silently(tmp_path, capfd, own_drafter, pattern):
    model = table_checkpoint(tmp_path, [3.0, 1.0, 0.0])
    draft = FunctionDrafter(lambda request: [0, 0, 0]) if own_drafter else model
    with LLM(model, draft=draft, draft_len=3) as llm:
        capfd.readouterr()
        output = run(llm, Guide(regex=pattern), max_tokens=11)
    assert output.text == (pattern.removesuffix("(ab)+") + "ab" * 6)[:11]
    assert capfd.readouterr().err == ""


def test_a_model_without_eos_and_with_padding_stops_when_the_form_is_whole(tmp_path):
    model = table_checkpoint(tmp_path, [1.0, 0.0, 0.0, 9.0, 9.0], tokens=["a", "b", "c"])
    with LLM(model, draft=model, draft_len=4) as llm:
        output = run(llm, Guide(regex="b{2}c"), min_tokens=10)
    assert (output.text, output.finish_reason) == ("bbc", "stop")


def test_each_end_token_waits_for_the_form_and_for_min_tokens(tmp_path):
    model = table_checkpoint(tmp_path, [0.0, 1.0, 2.0, 3.0, 4.0], eos_token_id=[3, 4])
    with LLM(model, draft=model, draft_len=3) as llm:
        guide = Guide(regex="(ab)+")
        assert run(llm, guide).token_ids == [0, 1, 4]
        assert run(llm, guide, logit_bias={3: 9}).token_ids == [0, 1, 3]
        assert run(llm, guide, logit_bias={2: 9}, stop_token_ids=[2]).token_ids == [0, 1, 2]
        assert run(llm, guide, min_tokens=3).token_ids == [0, 1, 0, 1, 4]
        assert run(llm, Guide(regex="a[ae]+")).token_ids == [0, 0, 4]


def test_looking_ahead_leaves_no_trace(llm):
    compiler, draw = GrammarCompiler(llm.tokenizer), random.Random(0)
    text, guide = b'{"n": 42, "b": 1}', Guide(json=SCHEMA)
    grammar, plain = compiler.compile(guide), compiler.compile(guide)
    for place, token in enumerate(text):
        for _ in range(3):
            drafts = [*text[place : place + draw.randrange(4)], draw.choice([32, 49, EOS_ID, -1])]
            rows = grammar.allowed(drafts)
            assert torch.equal(rows[0], plain.allowed([])[0])
            assert torch.equal(rows[1:], grammar.allowed(drafts, 1))
        assert grammar.accept(token) == plain.accept(token) == (place == len(text) - 1)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def chain_of_references(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        (Guide(json={"type": "banana"}), "banana"),
        (Guide(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Guide(json={"$ref": "#"}), "no text has this form"),
        (Guide(json="{"), "JSON schema cannot be used"),
        (Guide(json=nested(101)), "nested more than 100"),
        (Guide(json="[" * 100_000), "nested more than 100"),
        (Guide(json=chain_of_references(6000)), "too complex"),
        (Guide(regex="("), "unclosed group"),
        (Guide(regex="a" * 300_000), "more than 262144 characters"),
    ],
)
def test_a_bad_form_is_refused_in_one_line(llm, guide, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        run(llm, guide)
    assert "\n" not in str(refusal.value)


def test_large_and_deep_forms_that_are_sound_work(llm):
    assert run(llm, Guide(json=nested(98)), max_tokens=1).text == "["
    assert int(run(llm, Guide(choice=[str(i) for i in range(2000)])).text) < 2000
    assert run(llm, Guide(regex="((a{1000}){1000}){1000}"), max_tokens=3).text == "aaa"


def test_without_llguidance_the_error_names_the_extra(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(RequestError, match=r"specstep\[grammar\]"):
        run(llm, Guide(regex="new"))


@pytest.mark.parametrize("draft_len", [0, 3])
def test_a_stop_token_ends_a_form_only_where_it_is_complete(llm, draft_len):
    options = {"draft_len": draft_len, "temperature": 1, "seed": 0}
    letters = run(llm, Guide(regex="[a-z]{4}"), stop_token_ids=[99], logit_bias={99: 50}, **options)
    assert re.fullmatch("[a-z]{4}", letters.text)
    document = run(llm, Guide(json=SCHEMA), stop_token_ids=[44], **options)
    assert json.loads(document.text).keys() == {"n", "b"} and document.finish_reason == "stop"
    seen = []
    digits = run(
        llm,
        Guide(regex="1,2(,3)*"),
        stop_token_ids=[44],
        logit_bias={44: 50},
        logits_processor=lambda tokens, _: seen.append(tokens),
        **options,
    )
    assert (digits.text, digits.stop_reason, len(seen)) == ("1,2", 44, 4)


@pytest.mark.parametrize(
    "schema",
    [
        {"const": -(2**63)},
        {"enum": [0, [2**53 + 1]]},
        {"type": "integer", "maximum": -(2**63)},
        {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1},
    ],
)
def test_numbers_that_llguidance_would_round_or_crash_on_are_refused(llm, schema):
    with pytest.raises(RequestError, match="JSON schema cannot be used"):
        run(llm, Guide(json=schema))


def test_a_limit_in_mid_output_blames_the_grammar_and_no_other_request(llm):
    guide = Guide(regex=r"(\w{1,20} ?){1,100}\.")
    params = SamplingParams(guided_decoding=guide, allowed_token_ids=[97], max_tokens=2000)
    failed, other = llm.generate(["a", "b"], [params, SamplingParams(max_tokens=3)])
    assert failed.outputs[0].error.startswith(GRAMMAR_LIMIT)
    assert other.outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    "field",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": ["integer", "null"], "exclusiveMinimum": -(2**63), "maximum": 2**64 - 1},
        {"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max},
        {"anyOf": [{"type": "integer", "minimum": -(2**63), "exclusiveMaximum": 2**63}]},
    ],
)
@pytest.mark.parametrize("sign", [-99, 99])
def test_the_bounds_of_int64_and_of_floats_are_taken_and_kept(llm, field, sign):
    schema = {"type": "object", "properties": {"const": field}, "required": ["const"]}
    bias = {ord("-"): sign, ord("9"): 60, ord("."): -99, ord(","): -99, ord("}"): 30}
    output = run(llm, Guide(json=schema), logit_bias=bias, max_tokens=300)
    assert 10**17 < abs(json.loads(output.text)["const"]) < 2**63
