from types import SimpleNamespace

from specstep.apps.bench import turns
from specstep.apps.bench.suites import pairs
from specstep.models.transformers_engine import TransformersEngine
from support.families import RECURRENT, needs_recurrent_rollback


def test_the_hybrids_ratio_is_of_a_pass_of_four_rows_to_a_pass_of_one(monkeypatch):
    needs_recurrent_rollback()
    rows, forward = [], TransformersEngine.forward

    def counting(engine, feeds):
        rows.append(feeds[0].length - engine.num_cached(0))
        return forward(engine, feeds)

    monkeypatch.setattr(TransformersEngine, "forward", counting)
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: sum(rows)))
    result = pairs.time_hybrid_passes(RECURRENT["nemotron_h"] | {"vocab_size": 64}, turns=3)
    assert (result["one_row_ms"], result["four_rows_ms"], result["ratio"]) == (1000, 4000, 4)
