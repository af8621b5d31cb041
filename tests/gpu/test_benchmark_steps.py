import pytest

from specstep.apps.bench.suites import gpu
from specstep.models.loading import EngineOptions, random_engine


@pytest.fixture
def engines():
    shape = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    options = EngineOptions(kv_cache_tokens=512)
    return [random_engine(gpu.DRAFT | shape, options, seed=seed) for seed in (0, 1)]


def test_a_case_sets_each_step_beside_its_passes(engines, monkeypatch):
    monkeypatch.setattr(gpu, "_REPEATS", 1)
    monkeypatch.setattr(gpu, "seconds", lambda step: 0.01 * len(step()))
    monkeypatch.setattr(gpu, "_pass_ms", lambda engine, requests, rows: rows)
    monkeypatch.setattr(gpu, "_rated_gb_per_s", lambda: 1)
    case = gpu.measure_case(*engines, 2, 8)
    assert case["plain"]["tokens_per_s"] == pytest.approx(100)
    assert case["speculative"]["step_over_passes"] == pytest.approx(20 / (4 * 1 + 5))
    assert case["projected_speedup_by_acceptance"]["0.6"] == pytest.approx((1 - 0.6**5) / 0.4)


def test_a_timed_step_verifies_every_requests_drafts(engines):
    target, draft = engines
    with gpu.generating(target, draft, 2, 8) as (executor, requests):
        assert [request.num_output_tokens for request in requests] == [1, 1]
        executor.step()
        assert [request.speculation.drafted for request in requests] == [gpu.DRAFT_LEN] * 2
    assert target.cache_usage == draft.cache_usage == 0
