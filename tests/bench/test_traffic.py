import json
import math
from pathlib import Path

import pytest
from scipy import stats

from specstep.apps.bench.config import PLAIN
from specstep.apps.bench.suites.decode import SPECULATIVE
from specstep.apps.bench.suites.traffic import lines_of_turn
from specstep.apps.bench.suites.traffic_tables import LIMITS, SPEED_UPS, spread, summarize
from specstep.apps.bench.traffic_plot import draw
from specstep.executor.engine import Engine
from support.cli import json_lines, specstep
from support.manual import run_commands

pytestmark = pytest.mark.usefixtures("in_process")

LINES = [
    {"prompt": "Why? " * 8, "max_tokens": 9, "temperature": 1, "seed": 4, "n": 2},
    {"messages": [{"role": "user", "content": "Hi"}], "guided_choice": ["yes"]},
    {"prompt": [5, 6], "top_p": 9},
    {"prompt": [5, 6]},
]


@pytest.fixture
def bench(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    common = ("bench", "--model", pair.target, "--draft", pair.draft, "--draft-len", 2)
    common += ("--prompts", "own.jsonl", "--max-tokens", 4, "--output", "out.json")
    return lambda *flags: specstep(*common, *flags)


def timings(path="out.json"):
    return [record for record in json.loads(Path(path).read_text())["records"] if "turn" in record]


def test_lines_run_as_generate_runs_them_at_each_concurrency(bench, pair, monkeypatch):
    submit, jobs = Engine.submit, []
    monkeypatch.setattr(Engine, "submit", lambda self, new: (jobs.extend(new), submit(self, new)))
    flags = ("--input", "own.jsonl", "--max-tokens", 4, "--presence-penalty", 1)
    answers = json_lines(specstep("generate", "--model", pair.target, *flags).out)
    expected = sorted([request.tokens for request in job.requests] for job in jobs)
    run = bench("--concurrency", "1,3", "--presence-penalty", 1)
    assert run.status == 0 and "line 3: top_p" in run.err and "1 of 4 lines are left out" in run.err
    assert sorted([request.tokens for request in job.requests] for job in jobs[-3:]) == expected

    tokens = sum(len(o["token_ids"]) for a in answers for o in a.get("outputs", [a]) if "text" in o)
    records = timings()
    assert [record["value"]["new_tokens"] for record in records] == [tokens] * 8 + [2 * tokens] * 8
    assert [record["engine"] == PLAIN for record in records] == [True, False, False, True] * 4
    assert all((r["engine"] == PLAIN) == (not r["value"]["drafted"]) for r in records)
    # The second sample finds the first's prompt. No repeat, and no turn, finds more.
    cached = [record["value"]["cached_tokens"] for record in records]
    assert cached == [cached[0]] * 8 + [2 * cached[0]] * 8 and cached[0] > 0
    rows = json.loads(Path("out.json").read_text())["summary"]["traffic"][SPEED_UPS]
    assert rows[0]["mean batch"] < 2 < rows[2]["mean batch"]

    assert bench("--concurrency", "1,3", "--presence-penalty", 1, "--resume").out == run.out
    assert "presence_penalty was 1.0" in bench("--resume").err


def test_a_batch_file_is_traffic_without_being_told(bench):
    pytest.importorskip("fastapi")
    body = {"prompt": ["a", "b"], "ignore_eos": True}
    Path("own.jsonl").write_text(
        json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body})
    )
    assert bench("--max-batch-size", 1).status == 0
    assert [record["value"]["new_tokens"] for record in timings()] == [8] * 8
    assert all((r["engine"] == PLAIN) == (not r["value"]["drafted"]) for r in timings())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--concurrency", "0"), "from 1 to --max-batch-size"),
        (("--concurrency", "1,65"), "from 1 to --max-batch-size"),
        (("--suite", "machine", "--temperature", 1), "--temperature: it needs the traffic suite"),
        (("--modes", "greedy"), "leave out --engines, --modes"),
        (("--top-p", 9), "top_p"),
    ],
)
def test_bad_flags_give_one_line_and_write_nothing(bench, flags, cause):
    [message] = bench(*flags).messages
    assert cause in message and not Path("out.json").exists()


def test_the_turns_share_out_a_long_file_and_repeat_a_short_one():
    parts = [lines_of_turn(range(100), turn, 4) for turn in range(4)]
    assert sorted(line for part in parts for line in part) == list(range(100))
    assert lines_of_turn(range(3), 1, 1) == [0, 1, 2]
    assert lines_of_turn(range(3), 1, 4) == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("count", [4, 5, 8, 30])
def test_the_spread_is_students_interval(count):
    ratios = [1.5 + 0.1 * math.sin(turn) for turn in range(count)]
    low, high = stats.ttest_1samp(list(map(math.log, ratios)), 0).confidence_interval()
    assert math.log(spread(ratios)) == pytest.approx((high - low) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("gains", "noise", "paying", "stop"),
    [
        ((2, 1.3, 0.8), 0.01, 4, 16),
        ((2, 1.01, 1), 0.001, 1, 4),
        ((2, 1.9, 1.5), 0.01, 16, None),
        ((0.9, 0.8, 0.7), 0.01, None, 1),
        ((2, 1.1, 1), 0.2, 1, None),
    ],
)
def test_the_limit_is_where_the_gain_ends(gains, noise, paying, stop):
    def record(engine, concurrency, turn, seconds):
        labels = {"engine": engine, "precision": "stored", "case": f"{concurrency} at once"}
        return labels | {"turn": turn, "value": {"new_tokens": 100, "decode_seconds": seconds}}

    records = [
        record(engine, concurrency, turn, seconds)
        for concurrency, gain in zip((1, 4, 16), gains, strict=True)
        for turn in range(4)
        for engine, seconds in ((PLAIN, 1), (SPECULATIVE + "d", (1 + noise * (-1) ** turn) / gain))
    ]
    tables = summarize(records)
    assert [row["speed-up"] for row in tables[SPEED_UPS][1::2]] == pytest.approx(gains)
    [limit] = tables[LIMITS]
    assert (limit["pays up to"], limit["stops paying at"]) == (paying, stop)


def test_the_manuals_example_gives_a_table_and_a_plot(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_commands("docs/own-traffic.md", "Before you deploy", pair.target, pair.draft)
    assert LIMITS in run.out and len(timings("traffic.json")) == 3 * 3 * 4
    assert "plain decoding" in Path("traffic.svg").read_text()


def test_the_plot_tells_apart_drafts_in_folders_of_one_name(tmp_path):
    drafts = [f"{run}$/last\x1b$" for run in "ab"]
    value = {"new_tokens": 100, "decode_seconds": 1}
    labels = {"precision": "stored", "case": "1 at once", "turn": 0, "value": value}
    engines = [PLAIN, *(SPECULATIVE + draft for draft in drafts)]
    draw(summarize([labels | {"engine": each} for each in engines]), "", tmp_path / "a.svg")
    assert all(rf"{run}$/last\x1b$" in (tmp_path / "a.svg").read_text() for run in "ab")
