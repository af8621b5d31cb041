"""The `gpu` suite on tiny models, with a CPU in the place of a device."""

import json

import pytest
import torch

from specstep.apps.bench.figures import tabulate
from specstep.apps.bench.suites.gpu import baseline, decoding, models, suite, timing, two_cards
from specstep.apps.bench.suites.gpu.timing import Case
from specstep.models.decoder import Decoder
from specstep.models.loading import EngineOptions
from specstep.ops.native import load_library
from support.graphs import CpuRecorder, capturing
from support.native import on_thread_ranks

pytestmark = [
    pytest.mark.skipif(not load_library("model"), reason="the reference is never captured"),
    pytest.mark.filterwarnings("error:specstep", "ignore:the target has kept"),
]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    shape = {"vocab_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    monkeypatch.setattr(models, "TARGET", models.TARGET | shape | {"hidden_size": 128})
    monkeypatch.setattr(models, "DRAFT", models.DRAFT | shape | {"hidden_size": 64})
    for name in ("WARM_UP", "WARM_UP_OF_AUTO", "REPEATS"):
        monkeypatch.setattr(timing, name, 3)
    monkeypatch.setattr(suite, "CACHE_TOKENS", 1024)
    monkeypatch.setattr(suite, "PREFILL_TOKENS", 20)
    for module in (suite, two_cards):
        monkeypatch.setattr(module, "CASES", [Case(2, 20)])


def test_a_step_is_set_beside_its_passes_and_the_pair_agrees(monkeypatch):
    now, forward = [0.0], Decoder.forward

    def costly(decoder, *args):
        now[0] += 0.005 if decoder is target.decoder else 0.001
        return forward(decoder, *args)

    def seconds(work):
        start = now[0]
        work()
        return now[0] - start

    with capturing(lambda: CpuRecorder(clock=lambda: now[0])):
        options = EngineOptions(kv_cache_tokens=1024)
        target, draft = (models.load(each, options) for each in (models.TARGET, models.DRAFT))
    monkeypatch.setattr(Decoder, "forward", costly)
    monkeypatch.setattr(timing, "seconds", seconds)

    timed = decoding.Decoding(target, Case(2, 20), 1)
    fixed, auto = timed.fixed(draft), timed.auto(draft, 1)

    assert timed.plain["tokens_per_s"] == pytest.approx(400)
    assert (fixed["step_ms"], fixed["step_over_passes"]) == pytest.approx((9, 1))
    assert fixed["projected_speedup"] == pytest.approx((1 - 0.7**5) / 0.3 * 5 / 9)
    assert fixed["measured_speedup"] == pytest.approx(fixed["tokens_a_step"] * 5 / 9)
    assert fixed["tokens_a_step"] > 3 and auto["measured_speedup"] > 1
    assert target.cache_usage == draft.cache_usage == 0


def test_the_figures_keep_the_fields_of_version_1():
    with capturing():
        figures = json.loads(json.dumps(suite.measure_one_card(CPU, 1)))

    [case] = figures["decoding"]
    assert case["plain"].keys() >= {"step_ms", "pass_ms", "tokens_per_s", "bandwidth_share"}
    assert case["speculative"].keys() >= {"draft_pass_ms", "verify_pass_ms", "step_over_passes"}
    assert list(case["projected_speedup_by_acceptance"]) == ["0.6", "0.7", "0.8"]
    assert case["plain"]["has_graphs"] and figures["head"][0]["fixed"]["best_draft_len"] <= 4
    assert {"gpu, int8_draft", "gpu, head", "gpu, prefill"} < tabulate("gpu", figures).keys()


def test_two_ranks_take_the_same_steps():
    with capturing():
        results = on_thread_ranks(2, lambda ranks: two_cards.measure_rank(ranks, CPU, 1024, 1))

    [first], [second] = results
    assert first["plain"]["has_graphs"]
    assert first["int8"]["tokens_a_step"] == second["int8"]["tokens_a_step"] > 2


def test_transformers_is_timed_and_says_whether_it_compiled():
    figures = baseline.measure(models.TARGET, CPU, 8)

    assert figures["step_ms"] > 0 and not figures["is_compiled"]  # It compiles only on a GPU.
