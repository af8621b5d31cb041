import json
import sys
from pathlib import Path

import psutil
import pytest

from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.suites import decode_tables, workloads
from support.cli import specstep

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def bench(pair, tmp_path):
    """Runs the command, and gives its result with the tables of each suite."""
    output, models = tmp_path / "results.json", ("--model", pair.target, "--draft", pair.draft)
    (tmp_path / "prompts.txt").write_text("Why?\n")
    common = ("--prompts", tmp_path / "prompts.txt", "--quick", "--max-tokens", 6)

    def run(*arguments):
        result = specstep("bench", *models, *common, "--output", output, *arguments)
        return result, output.exists() and json.loads(output.read_text())["summary"]

    return run


@pytest.fixture
def openvino(tmp_path, monkeypatch):
    """The flags of a fake OpenVINO, whose target is its draft too."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("fake_openvino")))
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    (tmp_path / "openvino_model.xml").touch()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2}')
    return "--openvino-python", sys.executable, "--openvino", tmp_path, "--openvino-draft", tmp_path


def test_openvino_runs_at_its_fastest_with_our_options_and_no_telemetry(bench, openvino, tmp_path):
    result, summary = bench(*openvino, "--engines", "speculative,openvino-plain,openvino-draft")
    assert result.status == 0, result.err
    tables = summary["decode"]
    speeds = {row["engine"]: row["overall"] for row in tables[decode_tables.SPEEDS]}
    assert (speeds["OpenVINO plain"], speeds["OpenVINO draft"]) == pytest.approx((10, 20))
    ratios = next(rows for title, rows in tables.items() if title.startswith("Ratios"))
    assert [row["against"] for row in ratios] == ["OpenVINO draft"] * 2
    assert tables["Prefill and memory"][0]["first token, s"] == 0.5
    calls = [*map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())]
    wanted = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "stop_token_ids": [2]}
    assert (wanted | {"num_assistant_tokens": 5}).items() <= calls[-1].items()
    assert all(call["opted_out"] == "1" and not psutil.pid_exists(call["pid"]) for call in calls)


def test_prefill_and_batch_have_a_ratio_for_each_peer(bench, openvino, llama, monkeypatch):
    monkeypatch.setattr(workloads, "_PREFILL_TOKENS", 40)
    result, summary = bench(
        *(*openvino, "--openvino-properties", "{}", "--openvino-draft-len", 5),
        *("--llama-server", llama.server, "--gguf", llama.fast),
        *("--suite", "prefill,batch", "--engines", "llama-plain,openvino-draft"),
    )
    assert result.status == 0, result.err
    [prefill], [batch] = summary["prefill"].values(), summary["batch"].values()
    assert [row["tokens/s"] for row in prefill[:2]] == [160, 80]
    assert prefill[2]["that ratio"] == pytest.approx(2 * prefill[2]["ratio"])
    assert (batch[-1]["against"], batch[-1]["also against"]) == (
        "llama.cpp plain",
        "OpenVINO draft",
    )
    assert batch[1]["tokens/s"] == pytest.approx(24 / 0.6)


def test_openvinos_failure_is_quoted(bench, openvino):
    result, _ = bench(
        *openvino, "--openvino-properties", '{"UNKNOWN": 1}', "--engines", "openvino-plain"
    )
    assert result.status and "Unsupported property UNKNOWN" in result.messages[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--openvino-python", "missing"), "missing is not a program"),
        (("--openvino-int8", Path(__file__).parent), "has no openvino_model.xml"),
        (("--openvino-properties", "[1]"), "a JSON object"),
        (("--precisions", "q4"), "'q4' is not one of stored, int8, int4"),
        (("--precisions", "int4", "--with-int8"), "excludes"),
        (("--llama-server", sys.executable, *("--gguf-shared", __file__) * 2), "name of its own"),
        (
            ("--llama-server", sys.executable, "--gguf-shared", __file__, "--adapter", "lora"),
            "would run --gguf-shared without it",
        ),
    ],
)
def test_bad_flags_are_named_before_anything_runs(bench, openvino, arguments, cause):
    result, summary = bench(*openvino, *arguments)
    [message] = result.messages
    assert result.status and cause in message and not summary


def test_a_busy_process_runs_only_beside_its_own_engine(bench, monkeypatch):
    before, company, run = set(psutil.Process().children()), [], OwnEngine.run

    def count(engine, work):
        if work.max_tokens == 6:
            company.append((engine, len(set(psutil.Process().children()) - before)))
        return run(engine, work)

    monkeypatch.setattr(OwnEngine, "run", count)
    result, summary = bench("--suite", "busy", "--precisions", "int4")
    assert result.status == 0, result.err
    assert [number for _, number in company] == [0, 1, 1, 0] * 2
    assert len(set(company)) == len({engine for engine, _ in company}) == 2
    [rows] = summary["busy"].values()
    assert [(row["case"], row["against"], row["same tokens"]) for row in rows[1::2]] == [
        ("plain", "idle", True),
        ("speculative", "idle", True),
    ]
    assert set(psutil.Process().children()) <= before
