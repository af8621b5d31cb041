import re
import runpy
from pathlib import Path

import pytest

from specstep import LLM, SamplingParams

SCRIPTS = Path(__file__).parents[2] / "scripts"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.real_model
def test_the_two_model_script_gets_the_same_text_with_and_without_its_draft(run_script):
    out = run_script("run_two_model.py", "--model", SMALL, "--draft", SMALL, "--max-tokens", 16)
    assert "tide" in out.lower() and "The text is the same" in out


def test_the_embedded_loop_gives_the_greedy_text_of_the_executor(pair, run_script):
    prompts = ["first", "the second"]
    models = ["--model", pair.target, "--draft", pair.draft]
    out = run_script("embed_in_loop.py", *models, "--temperature", 0, *prompts)
    with LLM(pair.target) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=32))
    assert all(repr(result.outputs[0].text) in out for result in results)
    counts = re.findall(r"accepted (\d+) of (\d+)", out)
    assert [0 < int(accepted) < int(drafted) for accepted, drafted in counts] == [True, True]
    assert not re.search("specstep.executor|PyExecutor", (SCRIPTS / "embed_in_loop.py").read_text())


def test_the_trainers_logprobs_match_after_updates_that_move_them(pair, run_script):
    flags = ("--steps", 2, "--max-tokens", 6, "--learning-rate", 1e-3)
    out = run_script("train_with_rollouts.py", "--model", pair.target, *flags)
    gaps, moves = (re.findall(rf"{words} (\S+)", out) for words in ("trainer's by", "by up to"))
    assert (len(gaps), len(moves)) == (3, 2) and " 0 of them drafts" not in out
    assert 1000 * max(map(float, gaps)) < min(map(float, moves))
