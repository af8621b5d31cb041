import dataclasses
import itertools
import math

import pytest
import torch

from specstep.apps.bench.engines.base import Timing
from specstep.apps.bench.plot import _blocks
from specstep.apps.bench.prompts import (
    DEFAULT_PROMPTS,
    as_prompts,
    in_task_order,
    one_for_each_task,
    shortest,
)
from specstep.apps.bench.report import to_text
from specstep.apps.bench.suites import comparison, decode_tables, divergence
from specstep.apps.bench.suites.decode_tables import _bytes_read
from specstep.apps.bench.suites.rules import expected_tokens
from specstep.apps.files.input_file import read_input

MACHINE = {"arch": "x", "cpus": 2, "threads": 2, "bytes_a_second": 2e10, "flops": 1e11}


def read_prompts(path):
    return as_prompts(path, in_task_order(read_input(path)))


def record(engine, prompt, seconds):
    counts = {"prompt_tokens": 20, "new_tokens": 11, "decode_tokens": 10, "steps": 10}
    timing = Timing(first_token_seconds=1.0, decode_seconds=seconds, **counts)
    labels = {"kind": "timing", "precision": "stored", "mode": "greedy", "task": prompt}
    return labels | {"engine": engine, "prompt": prompt, "value": dataclasses.asdict(timing)}


def summarize(seconds):
    records = [
        record(engine, prompt, time)
        for engine, times in seconds.items()
        for prompt, time in zip("ab", times, strict=False)
    ]
    tables = decode_tables.summarize([{"kind": "machine", "value": MACHINE}, *records])
    return {title.split()[0].strip(","): rows for title, rows in tables.items()}


@pytest.mark.parametrize(
    ("ours", "against", "ratio"), [("+ d", "draft", 1.25), ("plain", "plain", 2.5)]
)
def test_memory_is_compared_between_processes_with_the_same_models(ours, against, ratio):
    peaks = {"llama.cpp plain": 1e9, "llama.cpp draft": 2e9, "specstep plain": 3e9}
    records = [{"kind": "machine", "value": MACHINE}]
    for engine, peak in (peaks | {f"specstep {ours}": 3e9}).items():
        records.append(record(engine, "a", 1))
        records[-1]["value"] |= {"peak_bytes": peak, "base_bytes": 5e8 * (peak == 3e9)}
    [row] = decode_tables.summarize(records)[decode_tables.MEMORY]
    assert (row["against"], row["ratio"]) == (f"llama.cpp {against}", ratio)


def test_ratios_are_against_the_best_peer_on_shared_prompts():
    tables = summarize(
        {
            "specstep plain": [4, 4],
            "specstep + d": [1, 3],
            "transformers plain": [5],
            "transformers assisted": [7],
            "llama.cpp plain": [5, 5],
            "llama.cpp draft": [3, 3],
        }
    )
    assert [(row["against"], round(row["ratio"], 6)) for row in tables["Ratios"]] == [
        ("llama.cpp plain", 1.25),
        ("specstep plain", 2),
        ("transformers plain", 5),
        ("llama.cpp draft", 1.5),
    ]
    assert (tables["Decode"][1]["overall"], tables["Decode"][1]["a"]) == (5, 10)


@pytest.mark.parametrize(
    ("ngram", "wanted"),
    [
        (2.5, [("llama.cpp draft", 2, 3)]),
        (1.5, [("llama.cpp n-gram", 1, 1.5), ("llama.cpp draft", 2, 3)]),
    ],
)
def test_a_peers_forms_are_ranked_on_the_prompts_that_all_ran(ngram, wanted):
    seconds = {"specstep + d": [1, 1], "llama.cpp draft": [2, 4], "llama.cpp n-gram": [ngram]}
    rows = summarize(seconds)["Ratios"]
    assert [(row["against"], row["prompts"], round(row["ratio"], 6)) for row in rows] == wanted


def test_one_slow_turn_moves_the_ratio_but_not_the_median():
    records = [
        record(engine, "a", time) | {"suite": "s", "case": "c", "turn": turn}
        for turn, times in enumerate([(4, 1), (1, 1), (1, 1)])
        for engine, time in zip(("base", "other"), times, strict=True)
    ]
    [_, row] = comparison.summarize(records)["s: decode speed"]
    assert (row["against"], row["ratio"], row["median of turns"]) == ("base", 2, 1)


def test_bars_that_stand_together_come_from_the_same_prompts():
    tables = summarize({"ours": [1, 4], "theirs": [2, 8], "few": [2]})
    blocks = _blocks(tables["Decode"], tables["Equal"])
    assert [[(row["engine"], row["overall"]) for row in block] for block in blocks] == [
        [("ours", 4), ("theirs", 2)],
        [("ours", 10), ("few", 5)],
    ]


def test_prefill_figures_leave_out_runs_that_found_any_token_cached():
    runs = [record("e", "a", 1), record("e", "b", 1)]
    runs[1]["value"] |= {"cached_tokens": 1, "first_token_seconds": 0.1}
    [row] = decode_tables._prefill(runs)
    assert (row["prefills"], row["prefill tokens/s"], row["first token, s"]) == (1, 20, 1)


def test_divergence_is_weighted_by_the_stored_distribution():
    stored, quantized = torch.tensor([[0.75, 0.25, 0.0]]), torch.tensor([[0.25, 0.5, 0.25]])
    kl, agrees = divergence.compare(stored.log() + 3, quantized.log())
    assert kl.item() == pytest.approx(0.75 * math.log(3) - 0.25 * math.log(2))
    assert not agrees.item()


@pytest.mark.parametrize(("plain", "advice"), [(9, "small"), (1, "no draft")])
def test_the_fastest_draft_is_advised_if_it_pays(plain, advice):
    seconds = {"specstep plain": [plain], "specstep + big": [3], "specstep + small": [2]}
    assert summarize(seconds)["Which"][0]["use"] == advice


def test_rule_scores_average_to_the_known_acceptance():
    q, p = torch.tensor([2 / 3, 1 / 3]), torch.tensor([1 / 3, 2 / 3])
    mean = sum(
        q[list(drafts)].prod()
        * expected_tokens(torch.tensor(drafts), q.expand(2, 2), p.expand(2, 2))
        for drafts in itertools.product(range(2), repeat=2)
    )
    # With two tokens, coupling keeps a draft as often as rejection does.
    assert mean.tolist() == pytest.approx([1 + 10 / 9, 1 + 11 / 9, 1 + 10 / 9])


def test_coupled_score_matches_shared_gumbel_noise():
    q, p = torch.tensor([[0.5, 0.5, 0.0]]), torch.tensor([[0.2, 0.3, 0.5]])
    noise = torch.empty(100_000, 3).exponential_()
    agrees = ((q / noise).argmax(-1) == (p / noise).argmax(-1)).float().mean()
    score = sum(0.5 * expected_tokens(torch.tensor([x]), q, p)[2] for x in (0, 1))
    assert score.item() - 1 == pytest.approx(agrees.item(), abs=0.006)


def test_prompts_with_a_bom_and_crlf_take_turns_by_task(tmp_path):
    lines = [("a", "first and long"), ("a", "2"), ("b", "third")]
    text = "".join(f'{{"task": "{task}", "prompt": "{prompt}"}}\r\n' for task, prompt in lines)
    (tmp_path / "p.jsonl").write_text(text, encoding="utf-8-sig", newline="")
    prompts = read_prompts(tmp_path / "p.jsonl")
    assert [prompt.length for prompt in prompts] == [14, 5, 1]
    assert [prompt.length for prompt in shortest(prompts, 2)] == [5, 14]
    assert len(one_for_each_task(read_prompts(DEFAULT_PROMPTS))) == 6


def test_names_in_a_table_stay_text():
    text = to_text({"Title": [{"[/b]": "\x1b[2J[red]x"}]})
    assert text.split() == ["Title", "[/b]", "\\x1b[2J[red]x"]


def test_a_step_reads_the_weights_and_the_cache_as_it_then_is():
    timing = {"prompt_tokens": 80, "new_tokens": 20, "decode_tokens": 19, "cache_bytes": 1000}
    assert _bytes_read(timing, weight_bytes=5000) == 19 * (5000 + 900)


def test_logits_with_nan_have_no_divergence_to_report():
    assert divergence.compare(torch.zeros(1, 3), torch.full((1, 3), torch.nan))[0].isnan()
