from specstep.bench import pairs
from support.checkpoints import tiny_checkpoint
from support.families import BYTE_TOKENS, RECURRENT, save_model, tiny_model


def test_the_benchmark_measures_and_renders_each_row(tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "HYBRID", RECURRENT["nemotron_h"] | {"vocab_size": 64})
    target = str(tiny_checkpoint(tmp_path / "target"))
    foreign = str(save_model(tiny_model("gpt2"), tmp_path / "foreign", BYTE_TOKENS[::-1]))
    result = pairs.run_pairs_benchmark(
        target=target, draft=target, foreign_draft=foreign, max_tokens=12
    )
    assert result["transformers"]["fixed"]["acceptance"] > 0.5
    assert all(result["tokenizers"][name]["same_text"] for name in ("fixed", "auto"))
    assert result["hybrid"]["ratio"] > 0
    assert pairs.render(result).row_count == 4
