import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.results import Results
from specstep.apps.bench.suites import decode, decode_tables, divergence, pairs, sampler, workloads
from support.checkpoints import table_checkpoint
from support.cli import specstep
from support.engines import counting_table
from support.families import (
    BYTE_TOKENS,
    RECURRENT,
    needs_recurrent_rollback,
    save_model,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def bench(pair, output, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"task": "qa", "prompt": "Why?"}\n{"task": "math", "prompt": "1 + 1?"}\n')
    models = ("--model", pair.target, "--draft", pair.draft, "--prompts", prompts)
    common = ("bench", *models, "--quick", "--max-tokens", 6, "--output", output)
    return lambda *arguments: specstep(*common, *arguments)


def saved(output, **labels):
    records = json.loads(output.read_text())["records"]
    return [record for record in records if labels.items() <= record.items()]


def summary(output):
    return json.loads(output.read_text())["summary"]


def test_engines_take_turns_and_peers_run_at_their_fastest(bench, llama, output, tmp_path):
    plot = tmp_path / "plot.svg"
    result = bench(
        *("--draft", "ngram", "--with-int8", "--plot", plot, "--transformers-dtypes", "float32"),
        *("--llama-server", llama.server, "--gguf", llama.slow, "--gguf", llama.fast),
        *("--gguf-draft", llama.fast, "--llama-draft", "3,0", "--llama-draft", "5,0.4"),
        *("--llama-ngram", "3,4"),
    )
    assert result.status == 0, result.err
    stored = saved(output, kind="timing", precision="stored")
    assert [record["task"] for record in stored] == ["qa"] * 16 + ["math"] * 16
    assert len(saved(output, kind="timing", precision="int8")) == 12
    assert not any(record["value"]["cached_tokens"] for record in stored)
    tables = summary(output)["decode"]
    speeds = {row["engine"]: row["overall"] for row in tables[decode_tables.SPEEDS]}
    assert (speeds["llama.cpp plain"], speeds["llama.cpp draft"]) == pytest.approx((10, 25))
    assert saved(output, suite="choice")[2]["value"] == "5,0.4 with n-gram 3,4"
    assert not tables.pop(decode_tables.SUBSETS) and all(tables.values())
    assert all(title in result.out for title in tables)
    assert "llama.cpp draft" in plot.read_text()
    assert not any(psutil.pid_exists(request["pid"]) for request in llama.requests())


def test_an_interrupted_run_stops_its_servers_and_resumes(bench, llama, output, monkeypatch):
    flags = ("--engines", "plain,llama-plain", "--llama-server", llama.server, "--gguf", llama.fast)
    run = OwnEngine.run

    def interrupt(engine, work):
        if work.temperature:
            raise KeyboardInterrupt
        return run(engine, work)

    with monkeypatch.context() as patch:
        patch.setattr(OwnEngine, "run", interrupt)
        assert bench(*flags).status == 130
    assert not psutil.pid_exists(llama.requests()[0]["pid"])
    first = saved(output, kind="timing")
    assert len(first) == 3

    content = output.read_bytes()
    assert "exists; pass --resume" in bench(*flags).err
    assert "draft_len was 'auto' and is now 2" in bench(*flags, "--resume", "--draft-len", 2).err
    assert output.read_bytes() == content

    assert bench(*flags, "--resume").status == 0
    resumed = saved(output, kind="timing")
    assert (resumed[:3], len(resumed)) == (first, 8)


def test_the_limit_follows_the_machine_through_the_run(bench, output, monkeypatch):
    rates = iter([90e9, 20e9, 30e9])
    monkeypatch.setattr(decode, "measure_read_bandwidth", lambda: next(rates))
    assert bench("--engines", "plain,speculative").status == 0
    tables = summary(output)["decode"]
    [machine], [limits] = tables["Machine"], tables[decode_tables.LIMITS]
    [weights] = saved(output, kind="weights")
    assert (machine["least read GB/s"], machine["most read GB/s"]) == (20, 90)
    assert limits["limit, tokens/s"] == pytest.approx(24e9 / weights["value"]["target_bytes"])


def test_a_timing_is_saved_before_the_machine_is_read_again(bench, output, monkeypatch):
    reading = Mock(side_effect=[20e9, KeyboardInterrupt])
    monkeypatch.setattr(decode, "measure_read_bandwidth", reading)
    assert bench("--engines", "plain").status == 130
    assert len(saved(output, kind="timing")) == 1


def test_a_file_with_one_reading_of_the_machine_still_gives_limits(bench, output):
    assert bench("--engines", "plain").status == 0
    content, limits = (
        json.loads(output.read_text()),
        summary(output)["decode"][decode_tables.LIMITS],
    )
    later = saved(output, kind="machine", precision="stored")
    content["records"] = [record for record in content["records"] if record not in later]
    output.write_text(json.dumps(content))
    assert bench("--engines", "plain", "--resume").status == 0
    [before], [after] = limits, summary(output)["decode"][decode_tables.LIMITS]
    assert later and after["limit, tokens/s"] == pytest.approx(before["limit, tokens/s"])


def test_slow_forms_may_stop_after_the_first_prompts(bench, llama, output, tmp_path):
    plot = tmp_path / "plot.svg"
    flags = ("--llama-server", llama.server, "--gguf", llama.fast, "--gguf-draft", llama.fast)
    flags += ("--llama-draft", "5,0", "--llama-ngram", "2,4", "--reuse-prefill", "--resume")
    first = ("--num-prompts", 1, "--engines", "speculative,llama-plain,llama-draft,llama-ngram")
    assert bench(*flags, *first).status == 0
    sweeps = saved(output, suite="tuning")
    assert bench(*flags, "--engines", "speculative,llama-draft", "--plot", plot).status == 0
    assert saved(output, suite="tuning") == sweeps

    tables = summary(output)["decode"]
    ratios = next(rows for title, rows in tables.items() if title.startswith("Ratios"))
    assert [(row["against"], row["prompts"]) for row in ratios] == [("llama.cpp draft", 2)] * 2
    assert tables["Prefill and memory"][-1]["prefills"] == 2
    assert "On 2 prompts" in plot.read_text() and "On 1 prompt " in plot.read_text()


def test_a_sweep_has_the_ends_of_a_long_prompt(bench, llama, tmp_path):
    (tmp_path / "long.jsonl").write_text(
        '{"task": "a", "prompt": "Hi"}\n' + json.dumps({"task": "b", "prompt": "x" * 300})
    )
    flags = ("--llama-server", llama.server, "--gguf", llama.fast, "--engines", "llama-ngram")
    assert bench(*flags, "--prompts", tmp_path / "long.jsonl").status == 0
    _, short, cut, *_, whole = (request["body"]["prompt"][0] for request in llama.requests())
    assert len(short) < 30 and len(whole) > 300
    assert cut == whole[:96] + whole[-96:]


def test_divergence_is_small_but_not_nil_and_its_positions_are_bounded(bench, output, monkeypatch):
    monkeypatch.setattr(divergence, "_POSITIONS", 5)
    monkeypatch.setattr(divergence, "_POSITIONS_A_PROMPT", 3)
    result = bench("--suite", "divergence")
    assert result.status == 0, result.err
    [record] = saved(output, suite="divergence")
    assert record["value"]["token_ids"] == [list(b"Why"), list(b"1 ")]
    assert record["value"]["positions"] == 5 and 0 < record["value"]["mean KL, nats"] < 0.05
    assert record["value"]["mean KL, nats"] < record["value"]["others"]["int4"]["mean KL, nats"] < 5
    assert "0.000 " not in result.out


@pytest.mark.parametrize(("length", "mean", "later"), [(3, 4, 1), (1, 10, None)])
def test_divergence_is_also_given_without_first_positions(
    bench, output, monkeypatch, length, mean, later
):
    def compare(stored, quantized):
        return torch.tensor([10.0, 1.0, 1.0])[: len(stored)], torch.ones(len(stored), dtype=bool)

    monkeypatch.setattr(divergence, "_POSITIONS", 2 * length)
    monkeypatch.setattr(divergence, "_POSITIONS_A_PROMPT", length)
    monkeypatch.setattr(divergence, "compare", compare)
    assert bench("--suite", "divergence").status == 0
    [[row, _]] = summary(output)["divergence"].values()
    assert (row["mean KL, nats"], row["without first positions"]) == (mean, later)


def test_further_suites_share_the_file(bench, llama, output, monkeypatch):
    monkeypatch.setattr(workloads, "_PREFILL_TOKENS", 40)
    monkeypatch.setattr(workloads, "_PREFIX_TOKENS", 70)
    monkeypatch.setattr(workloads, "PASSAGE", "It opens at nine.")
    suites = ["prediction", "rules", "prefill", "batch", "worst-case", "prefix", "scaling"]
    result = bench(
        *("--suite", ",".join(suites), "--engines", "llama-plain"),
        *("--llama-server", llama.server, "--gguf", llama.fast),
    )
    assert result.status == 0, result.err
    rows = {suite: next(iter(tables.values())) for suite, tables in summary(output).items()}
    assert [len(rows[suite]) for suite in suites] == [3, 4, 2, 3, 4, 1, 3]
    assert rows["prefill"][0]["tokens/s"] == 160
    assert rows["batch"][1]["against"] == "llama.cpp plain"
    assert {record["value"]["new_tokens"] for record in saved(output, suite="batch")} == {24}
    for case in ("batch 8", "batch 32"):
        order = [record["engine"] for record in saved(output, case=case)]
        assert order == order[::-1] and {"specstep plain", "specstep speculative"} <= set(order)
    assert [row.get("same tokens") for row in rows["worst-case"]] == [None, True] * 2
    assert llama.requests()[-1]["flags"]["--parallel"] == "8"


def test_ranks_take_turns_with_one_rank_and_give_its_tokens(bench, output):
    result = bench("--suite", "ranks")
    assert result.status == 0, result.err
    [rows] = summary(output)["ranks"].values()
    assert [row["case"] for row in rows] == ["plain"] * 2 + ["4 drafts"] * 2
    for row in rows[1::2]:
        assert row["same tokens"] and 0 < row["guard's share"] < 1
        assert 0.5 <= row["a rank's share of weights"] < 0.8


def test_trees_take_turns_with_chains(bench, output):
    result = bench("--suite", "trees", "--modes", "greedy", "--num-prompts", 2, "--max-tokens", 24)
    assert result.status == 0, result.err
    chain, tree, *autos = summary(output)["trees"]["trees"]
    assert tree["step ratio"] == tree["tokens a step"] / chain["tokens a step"] > 1
    assert [row["drafts"] for row in autos] == ["auto, chains", "auto, trees"]


def test_a_users_loop_takes_turns_with_llm_and_gives_its_seeded_tokens(bench, output):
    result = bench("--suite", "loop", "--max-tokens", 16)
    assert result.status == 0, result.err
    [rows] = summary(output)["loop"].values()
    assert [(row["case"], row["against"], row["same tokens"]) for row in rows[1::2]] == [
        ("batch 1", "LLM", True),
        ("batch 4", "LLM", True),
    ]
    assert len({record["value"]["checksum"] for record in saved(output, suite="loop")}) == 4


def test_pairs_off_the_native_path_give_plain_decodings_tokens(
    bench, output, tmp_path, monkeypatch
):
    needs_recurrent_rollback()
    foreign = save_model(tiny_model("gpt2"), tmp_path / "foreign", BYTE_TOKENS[::-1])
    monkeypatch.setattr(pairs, "FOREIGN_DRAFT", str(foreign))
    monkeypatch.setattr(pairs, "HYBRID", RECURRENT["nemotron_h"] | {"vocab_size": 64})
    result = bench("--suite", "pairs", "--max-tokens", 16)
    assert result.status == 0, result.err
    rows, [hybrid] = summary(output)["pairs"].values()
    assert [row.get("same tokens") for row in rows] == [None, True, None, True, True]
    assert rows[1]["acceptance"] > 0 and hybrid["ratio"] > 0


def test_an_update_is_timed_beside_a_load(bench, output):
    result = bench("--suite", "rollouts", "--quick")
    assert result.status == 0, result.err
    [figures] = [record["value"] for record in saved(output, suite="rollouts")]
    assert figures["ratio"] == figures["update_s"] / figures["load_s"]
    assert figures["cache_mib"] == 0.125 and "share" in result.out


def test_suites_without_a_model_are_measured_once(output, monkeypatch):
    monkeypatch.setattr(sampler, "VOCAB_SIZES", (300,))
    monkeypatch.setattr(sampler, "SHAPES", ("peaked",))
    monkeypatch.setattr(sampler, "BATCH_SIZES", (2,))
    flags = ("bench", "--suite", "machine,sampler", "--quick", "--output", output, "--resume")
    result = specstep(*flags)
    assert result.status == 0, result.err
    [machine], cases = summary(output)["machine"]["machine"], summary(output)["sampler"]
    assert (machine["read GB/s"], machine["float32 GFLOP/s"]) == pytest.approx((20, 100))
    assert [row["options"] for row in cases["sampler, cases"]] == [*sampler.OPTIONS]
    assert specstep(*flags).out == result.out


def test_a_suite_that_is_stored_as_one_record_is_shown_whole_and_kept(bench, output):
    assert bench("--suite", "machine").status == 0
    content = json.loads(output.read_text())
    modes = {"plain": {"ratio": 0.991, "same_tokens": True}}
    content["records"] = [
        {"suite": "ranks", "value": {"ranks": 2, "weight_share": 0.502, "modes": modes}},
        {"suite": "server", "value": {"clients": [{"server": 11.25}], "load": {"mib": [372]}}},
    ]
    output.write_text(json.dumps(content))
    result = bench("--suite", "ranks,server", "--resume")
    assert saved(output) == content["records"]
    assert all(figure in result.out for figure in ("0.991", "0.502", "11.25", "372"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--suite", "decod"), "'decod' is not one of decode"),
        (("--engines", "vllm"), "'vllm' is not one of plain"),
        (("--gguf", "missing.gguf"), "missing.gguf"),
        (("--llama-server", "llama-server"), "needs --gguf"),
        (("--gguf", __file__, "--llama-server", "missing"), "missing is not a program"),
        (("--gguf", __file__, "--llama-server", sys.executable, "--llama-draft", "8"), "comma"),
        (("--plot", "plot.txt"), "must end in .png"),
        (("--output", "missing/results.json"), "existing folder"),
        (("--reuse-prefill", "--tensor-parallel-size", 2), "single rank"),
        (("--resume", "--overwrite"), "excludes --overwrite"),
    ],
)
def test_bad_flags_give_one_line_and_write_nothing(bench, output, arguments, cause):
    result = bench(*arguments)
    [message] = result.messages
    assert result.status and cause in message
    assert not output.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [("[1]", "not a file of benchmark"), ("{", "not a file of"), ('{"version": 9}', "version 9")],
)
def test_other_files_are_not_resumed(bench, output, content, cause):
    output.write_text(content)
    [message] = bench("--resume").messages
    assert cause in message
    assert output.read_text() == content


def test_a_bad_prompt_is_named_before_anything_loads(bench, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "Fine"}\n{"prompt": 7}\n')
    assert "line 2: its prompt" in bench("--prompts", tmp_path / "bad.jsonl").err.splitlines()[0]


def test_the_decode_suite_refuses_a_lines_options_by_name(bench, output, tmp_path):
    lines = '{"prompt": "a", "seed": null, "speed": 1}\n{"prompt": "b", "top_k": 2, "tools": [1]}'
    (tmp_path / "own.jsonl").write_text(lines)
    [message] = bench("--prompts", tmp_path / "own.jsonl", "--suite", "decode").messages
    assert "line 2 sets 'top_k', 'tools'" in message and not output.exists()


def test_a_file_of_the_last_release_resumes(tmp_path, monkeypatch):
    """`released/results.json` is what 3f1332b wrote for these flags, with `--modes greedy`."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released"), tmp_path / "run"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    table_checkpoint("alphabet", counting_table(26))
    output = Path("results.json")
    records, tables = saved(output), summary(output)
    flags = ["bench", "--model", "alphabet", "--draft", "ngram", "--prompts", "prompts.jsonl"]
    flags += ["--max-tokens", 6, "--engines", "plain,speculative", "--output", output, "--resume"]
    assert specstep(*flags, "--modes", "greedy").status == 0
    assert (saved(output), summary(output)) == (records, tables)
    assert specstep(*flags).status == 0
    assert saved(output)[: len(records)] == records and len(saved(output, mode="sampled")) == 4


def test_the_file_keeps_its_mode_and_its_link_and_has_one_writer(output, tmp_path):
    real = tmp_path / "real.json"
    real.touch(0o600)
    output.symlink_to(real)
    with closing(Results(output, {}, resume=True)) as results:
        results.once({"suite": "a"}, lambda: 1)
        with pytest.raises(ValueError, match="another run"):
            Results(real, {}, resume=True)
    assert output.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert saved(real) == [{"suite": "a", "value": 1}]


def test_the_command_imports_without_torch():
    check = "import sys, specstep.apps.cli.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
