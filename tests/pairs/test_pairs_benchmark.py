from types import SimpleNamespace

from specstep.apps.bench import pairs
from specstep.models.transformers_engine import TransformersEngine
from support.checkpoints import tiny_checkpoint
from support.families import (
    BYTE_TOKENS,
    RECURRENT,
    needs_recurrent_rollback,
    save_model,
    tiny_model,
)


def test_the_benchmark_measures_and_renders_each_row(tmp_path, monkeypatch):
    needs_recurrent_rollback()
    monkeypatch.setattr(pairs, "HYBRID", RECURRENT["nemotron_h"] | {"vocab_size": 64})
    target = str(tiny_checkpoint(tmp_path / "target"))
    foreign = str(save_model(tiny_model("gpt2"), tmp_path / "foreign", BYTE_TOKENS[::-1]))
    result = pairs.run_pairs_benchmark(
        target=target, draft=target, foreign_draft=foreign, max_tokens=12
    )
    assert result["transformers"]["fixed"]["acceptance"] > 0.5
    assert all(result["tokenizers"][name]["same_text"] for name in ("fixed", "auto"))
    assert pairs.render(result).row_count == 4


def test_the_hybrids_ratio_is_of_a_pass_of_four_rows_to_a_pass_of_one(monkeypatch):
    needs_recurrent_rollback()
    rows, forward = [], TransformersEngine.forward

    def counting(engine, feeds):
        rows.append(feeds[0].length - engine.num_cached(0))
        return forward(engine, feeds)

    monkeypatch.setattr(TransformersEngine, "forward", counting)
    monkeypatch.setattr(pairs, "time", SimpleNamespace(perf_counter=lambda: sum(rows)))
    result = pairs.time_hybrid_passes(RECURRENT["nemotron_h"] | {"vocab_size": 64}, repeats=3)
    assert (result["one_row_ms"], result["four_rows_ms"], result["ratio"]) == (1000, 4000, 4)
