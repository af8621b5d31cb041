"""OpenAI batch files, against the running server and the `openai` package's types."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from support.chats import CLOCK
from support.cli import json_lines, specstep
from support.manual import run_commands
from support.servers import CHAT, HELLO, RESPONSES, TEXT


def line(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


@pytest.fixture
def batch(pair, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run(lines, *flags):
        source.write_text("\n".join(e if type(e) is str else json.dumps(e) for e in lines))
        files = ("--input", source, "--output", output, "--resume")
        result = specstep("generate", "--model", pair.target, *files, *flags)
        records = json_lines(output.read_text()) if output.exists() else []
        result.records = sorted(records, key=lambda record: record["line"])
        return result

    run.output = output
    return run


def comparable(body):
    """Leaves out what differs between any two calls, or with the draft and the cache."""
    if isinstance(body, list):
        return list(map(comparable, body))
    if not isinstance(body, dict):
        return body
    varying = ("id", "created", "model", "speculation")
    kept = (name for name in body if name not in varying and not name.endswith("_details"))
    return {name: comparable(body[name]) for name in kept}


def test_a_body_means_what_it_means_to_the_server(batch, server):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [7, 8]}}}
    short = {"messages": HELLO, "max_tokens": 6, "seed": 3}
    lines = [
        line("chat", **short, n=2, logprobs=True, top_logprobs=2),
        line("schema", **short, response_format=schema),
        line("prompts", TEXT, prompt=["ab", "c"], seed=1, logprobs=1, n=2),
        line("bad value", **short, top_p=9),
        line("unknown field", **short, temprature=1),
        line("too long", TEXT, prompt="x" * 5000),
        line("half a character", TEXT, prompt="\ud800"),
    ]
    run = batch(lines)
    assert run.status == 1
    for given, record in zip(lines, run.records, strict=True):
        status, body = server.call(given["url"], given["body"])
        response = record["response"]
        assert (record["custom_id"], response["status_code"]) == (given["custom_id"], status)
        assert (record["error"] is None) == (status == 200)
        if status == 200:
            assert comparable(response["body"]) == comparable(body)
            (Completion if given["url"] == TEXT else ChatCompletion).model_validate(
                response["body"]
            )
        else:
            assert response["body"]["error"]["param"] == body["error"]["param"]
    assert [record["error"] is None for record in run.records] == [True] * 3 + [False] * 4


def test_a_line_may_call_tools_in_either_protocol(batch):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    options["logit_bias"] = {str(ord("}")): 100}
    function = {"type": "function", **CLOCK["function"]}
    lines = [
        line("chat", messages=HELLO, tools=[CLOCK], **options),
        line("response", RESPONSES, input=HELLO, tools=[function], **options),
    ]
    run = batch(lines, "--max-tokens", 99, "--tool-call-parser", "mistral")
    chat, response = (record["response"]["body"] for record in run.records)
    [choice], response = ChatCompletion.model_validate(chat).choices, Response(**response)
    [call], [item] = choice.message.tool_calls, response.output
    assert (choice.finish_reason, response.max_output_tokens) == ("tool_calls", 99)
    assert (call.id, call.function.name) == (item.call_id, item.name)
    assert '--tool-call-parser was "mistral"' in batch(lines, "--max-tokens", 99).err
    assert "only to an OpenAI batch" in batch(["Hello"], "--reasoning-parser", "none").err


def test_the_models_defaults_apply_unless_the_flag_restores_openais(batch, pair, tmp_path):
    folder = shutil.copytree(pair.target, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    lines = [line("a", RESPONSES, input="a", max_output_tokens=1)]
    for source, temperature in (("auto", 0.5), ("openai", 1)):
        batch.output.unlink(missing_ok=True)
        [record] = batch(lines, "--model", folder, "--generation-config", source).records
        assert record["response"]["body"]["temperature"] == temperature


def test_a_bad_line_fails_alone(batch):
    good = line("a", messages=HELLO, max_tokens=2, model="gpt-4o-mini")
    causes = {
        "not valid JSON": '{"custom_id": "cut", "bo',
        "line 1 has the same custom_id": good,
        '"custom_id"': good | {"custom_id": 3},
        '"method"': good | {"custom_id": "b", "method": "GET"},
        '"body"': good | {"custom_id": "c", "body": "x"},
        "'/v1/embeddings' is not one of": line("d", "/v1/embeddings", input="x"),
        "'seed' belongs in": good | {"custom_id": "f", "seed": 1},
        "cannot stream": line("e", messages=HELLO, stream=True),
    }
    run = batch([good | {"shop": 1}, *causes.values()])
    first, *failed = run.records
    assert run.status == 1 and first["response"]["status_code"] == 200
    assert first["metadata"] == {"shop": 1}
    assert run.err.count("asks for 'gpt-4o-mini'") == 1
    for number, (cause, record) in enumerate(zip(causes, failed, strict=True), 2):
        assert record["error"]["message"].startswith(f"line {number}: ") and record["error"]["code"]
        assert cause in record["error"]["message"]
    assert len({record["id"] for record in run.records}) == len(run.records)


def test_a_cut_run_resumes_by_custom_id_to_the_unbroken_result(batch):
    lines, flags = [line(name, messages=HELLO) for name in "abc"], ("--max-tokens", 5)
    flags += ("--random-seed", 1)

    def answers(run):
        return {r["custom_id"]: r["response"]["body"]["choices"] for r in run.records}

    whole = answers(batch(lines, *flags))
    assert whole["a"] != whole["b"]
    first, second, _ = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + second[:50])
    rewritten = [json.dumps(dict(reversed(e.items())), separators=",:") for e in reversed(lines)]
    run = batch(rewritten, *flags)
    assert "Resuming: 1 of 3" in run.err and answers(run) == whole

    assert "--max-tokens was 5 and is now 6" in batch(lines, *flags, "--max-tokens", 6).err
    changed = [line("a", messages=HELLO, top_p=0.5), *lines[1:]]
    assert "with custom_id 'a'" in batch(changed, *flags).err


def test_what_a_batch_cannot_run_with_is_refused_before_loading(batch, monkeypatch):
    lines = [line("a", messages=HELLO)]
    assert "--logprobs does not apply" in batch(lines, "--logprobs", 1).err.splitlines()[0]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "specstep[serve]" in batch(lines).err.splitlines()[0]


def test_the_manuals_batch_runs(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands("docs/files.md", "OpenAI batch files", pair.target, pair.draft)
    records = json_lines(Path("answers.jsonl").read_text())
    kinds = {record["custom_id"]: record["response"]["body"]["object"] for record in records}
    assert kinds == {"tides": "chat.completion", "capital": "text_completion"}
