import pytest

from specstep import LLM, LlmRequest, SamplingParams
from specstep.models import memory
from support.checkpoints import tiny_checkpoint
from support.families import CONFIGS, RECURRENT, ROLLS_BACK, UNCACHED, save_model, tiny_model
from support.recorded_runs import Recorded, engine_for, run_staggered, staggered_requests


@pytest.fixture(scope="module", params=CONFIGS)
def family(request, tmp_path_factory):
    model = tiny_model(request.param)
    folder = save_model(model, tmp_path_factory.mktemp(request.param))
    return model, engine_for(folder), engine_for(folder)


@pytest.mark.parametrize("wrong", [0, 0.4, 1], ids=["right", "sometimes", "wrong"])
def test_target_and_draft_match_a_cache_free_pass_at_every_step(family, wrong):
    model, *engines = family
    target, draft = Recorded(engines[0]), Recorded(engines[1], spoiled=wrong)
    requests = staggered_requests()
    run_staggered(target, draft, requests)

    target.assert_matches(model)
    draft.assert_matches(model)
    drafted = sum(request.speculation.drafted for request in requests)
    accepted = sum(request.speculation.accepted for request in requests)
    assert accepted in {0: [drafted], 0.4: range(1, drafted), 1: [0]}[wrong]
    assert drafted > 30
    # A rollback is exact, so no token that was kept is ever fed twice.
    once = sum(len(request.tokens) - 1 for request in requests) + drafted - accepted
    assert target.rows_fed == once
    assert draft.rows_fed < once
    assert [engine.cache_usage for engine in engines] == [0, 0]


def test_each_family_runs_in_its_fastest_exact_way(family):
    model, engine, _ = family
    if hasattr(engine, "runner"):
        slower = dict.fromkeys(UNCACHED, "UNCACHED") | {"llama4_text": "SINGLY"}
        slower |= dict.fromkeys(() if ROLLS_BACK else RECURRENT, "UNCACHED")
        assert engine.runner.mode.name == slower.get(model.config.model_type, "BATCHED")
    else:
        assert model.config.model_type in ("llama", "mistral", "mixtral", "qwen2", "qwen3")


@pytest.mark.parametrize(
    ("target_family", "draft_family"),
    [("nemotron_h", "llama"), ("qwen3", "mamba2"), ("gemma2", "qwen3_next")],
)
def test_unlike_models_pair_and_recompute_after_preemption(tmp_path, target_family, draft_family):
    models = [tiny_model(target_family, hidden_size=64), tiny_model(draft_family)]
    target, draft = (
        Recorded(engine_for(save_model(model, tmp_path / str(index)), kv_cache_tokens=64))
        for index, model in enumerate(models)
    )
    executor = run_staggered(target, draft, staggered_requests(5, max_tokens=24))
    assert executor.scheduler.num_preemptions > 0
    target.assert_matches(models[0])
    draft.assert_matches(models[1])


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_refused_drafts_leave_a_full_or_sliding_cache(tmp_path, backend, window):
    model = tiny_model("mistral", sliding_window=window)
    folder = save_model(model, tmp_path)
    target = Recorded(engine_for(folder, backend=backend))
    request = LlmRequest(0, [1, 2, 3], SamplingParams(max_tokens=60))
    run_staggered(target, Recorded(engine_for(folder), spoiled=1), [request])
    assert (request.speculation.accepted, request.speculation.steps) == (0, 60)
    target.assert_matches(model)


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_a_draft_whose_cache_is_dearer_than_the_targets_takes_what_fits(
    tmp_path, monkeypatch, family
):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1_000_000)
    target = save_model(tiny_model(family), tmp_path / "target")
    draft = tiny_checkpoint(tmp_path / "draft", num_key_value_heads=4, num_hidden_layers=4)
    with LLM(target, draft=draft, draft_len=2) as llm:
        results = llm.generate(["a", "a" * 400], SamplingParams(max_tokens=6, ignore_eos=True))
    assert [len(result.outputs[0].token_ids) for result in results] == [6, 6]
    assert [result.speculation.drafted > 0 for result in results] == [True, False]
