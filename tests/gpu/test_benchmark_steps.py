from specstep.apps.bench.suites import gpu
from specstep.models.loading import EngineOptions, random_engine


def test_the_gpu_suites_timed_steps_each_verify_every_requests_drafts():
    shape = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    options = EngineOptions(kv_cache_tokens=256)
    target, draft = (random_engine(gpu.DRAFT | shape, options, seed=seed) for seed in (0, 1))
    with gpu.generating(target, draft, 2, 8) as (executor, requests):
        assert [request.num_output_tokens for request in requests] == [1, 1]
        executor.step()
        assert [request.speculation.drafted for request in requests] == [gpu.DRAFT_LEN] * 2
    assert target.cache_usage == draft.cache_usage == 0
