import json
import shutil
import signal
import subprocess
import sys

import pytest

from specstep import LLM, SamplingParams
from support.checkpoints import table_checkpoint
from support.cli import specstep
from support.engines import counting_table

SAMPLING = ["--temperature", 0.8, "--top-p", 0.95, "--seed", 4, "--max-tokens", 20]


def test_json_has_the_result_of_the_same_chat_in_python(pair):
    with LLM(pair.target) as llm:
        params = SamplingParams(temperature=0.8, top_p=0.95, seed=4, max_tokens=20)
        [expected] = llm.chat([{"role": "user", "content": "hi"}], params)[0].outputs
    models = ["--model", pair.target, "--draft", pair.draft, "--draft-len", 3]
    run = specstep("generate", *models, *SAMPLING, "--json", "hi")
    record = json.loads(run.out)
    assert (record["text"], record["token_ids"]) == (expected.text, expected.token_ids)
    assert record["finish_reason"] == expected.finish_reason
    assert 0 < record["speculation"]["accepted"] < record["speculation"]["drafted"]
    assert "Loading draft: 100%" in run.err
    assert "tokens/s" in run.messages[-1] and "acceptance rate" in run.messages[-1]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A model that tries to clear the screen, as its own draft."""
    tokens = ["a", "\x1b", "[2J", "\x9b", "\r", "e", "\n", "z"]
    path = table_checkpoint(tmp_path_factory.mktemp("hostile"), counting_table(8), tokens=tokens)
    return ["--model", path, "--draft", path, "--draft-len", 3, "--no-chat", "--max-tokens", 7, "a"]


def test_control_characters_are_spelt_out(hostile):
    assert specstep("generate", *hostile).out == "\\x1b[2J\\x9b\\re\nz\n"
    as_json = specstep("generate", *hostile, "--json").out
    assert as_json[:-1].isprintable()
    assert json.loads(as_json)["text"] == "\x1b[2J\x9b\re\nz"


def test_trace_marks_each_token(hostile, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = specstep("generate", *hostile, "--trace").out
    assert "\x1b[32m[2J\x1b[0m" in coloured and "\x1b[34me\x1b[0m" in coloured
    monkeypatch.setenv("NO_COLOR", "1")
    assert specstep("generate", *hostile, "--trace").out == "\\x1b[[2J][\\x9b][\\r]{e}[\n]{z}\n"


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ([], "the answer was cut short by the limit of 7 tokens (--max-tokens)"),
        (["--json", "-n", 2], "2 of 2 answers were cut short by the limit of 7"),
        (["--max-seq-len", 4], "the answer was cut short by the context limit of 4 tokens"),
        (["--stop", "e"], None),
    ],
)
def test_a_cut_answer_names_its_limit(hostile, flags, warning):
    run = specstep("generate", *hostile, *flags)
    assert run.status == 0
    assert [warning in message for message in run.messages[:-1]] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        ([], "either a prompt or --input"),
        (["x" * 3000], "context limit of 2048"),
        (["x", "--stop-token-ids", 999], "token id 999"),
        (["x", "--top-p", 7], "top_p"),
        (["x", "--top-k", "many"], "--top-k"),
        (["x", "--logit-bias", "{"], "--logit-bias"),
        (["x", "--draft-len", "lots"], "draft_len"),
        (["x", "--colour"], "--colour"),
        (["x", "--draft", "/no/such\x1b[2J/model"], "/no/such"),
        (["--input", "/no/such/file"], "/no/such/file"),
    ],
    ids=range(11),
)
def test_bad_input_gives_one_line(pair, arguments, cause):
    run = specstep("generate", "--model", pair.target, *arguments)
    [message] = run.messages
    assert run.status and not run.out
    assert message.startswith("error: ") and cause in message and message.isprintable()


def test_a_damaged_checkpoint_gives_one_line(pair, tmp_path):
    weights = shutil.copytree(pair.target, tmp_path / "damaged") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    [message] = specstep("generate", "--model", weights.parent, "x").messages
    assert "model.safetensors" in message


def test_ctrl_c_stops_without_a_traceback(tmp_path):
    model = table_checkpoint(tmp_path, counting_table(26), max_position_embeddings=100_000)
    command = [sys.executable, "-m", "specstep", "generate", "--model", model, "--no-chat", "a"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(3) == b"bcd"
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and b"Traceback" not in err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "specstep", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generate" in run.stdout and "torch" not in run.stderr
