import pytest
import torch

from specstep import LLM, Feed, load_engine
from specstep.drafter.pass_cost import PassCost
from specstep.models.native_engine import NativeEngine
from support.checkpoints import table_checkpoint, tiny_checkpoint
from support.manual import run_examples
from support.native import fresh_logits, random_tokens
from support.pairs import engines


def test_the_manuals_loop_gives_the_seeded_tokens_of_llm(pair):
    names = run_examples("docs/embedding.md", pair.target, pair.draft, slice(1))
    with LLM(pair.target) as llm:
        results = llm.generate(["The capital of France", "Tides are"], names["params"])
    assert [(r.output_token_ids, r.text) for r in names["requests"]] == [
        (result.outputs[0].token_ids, result.outputs[0].text) for result in results
    ]
    assert names["target"].cache_usage == names["draft"].cache_usage == 0


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"backend": "transformers"}])
def test_the_engines_are_those_that_llm_uses(pair, options):
    target = load_engine(pair.target, **options)
    draft = load_engine(pair.draft, draft_for=target)
    assert isinstance(target, NativeEngine) == ("backend" not in options)
    with LLM(pair.target, draft=pair.draft, **options) as llm:
        for ours, theirs in zip((target, draft), engines(llm), strict=True):
            feeds = [Feed(0, [5, 6, 7], 3)]
            assert torch.equal(ours.forward(feeds), theirs.forward(feeds))


def test_a_draft_with_another_tokenizer_speaks_the_targets_ids(tmp_path):
    target = load_engine(table_checkpoint(tmp_path / "t", torch.zeros(3), tokens=list("abc")))
    other = table_checkpoint(tmp_path / "d", torch.tensor([9.0, 0, 0]), tokens=list("cba"))
    assert load_engine(other, draft_for=target).forward([Feed(0, [0], 1)]).argmax() == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draft_len": 3}, TypeError, "has no argument 'draft_len'"),
        ({"tensor_parallel_size": 2}, ValueError, "needs mpirun"),
        ({"draft_for": "a model"}, ValueError, "draft_for must be a target"),
        ({"draft_for": object(), "tensor_parallel_size": 1}, ValueError, "only one of"),
        ({"quantization": "int3"}, ValueError, "quantization must be"),
    ],
)
def test_options_that_cannot_be_followed_are_refused_before_loading(options, error, message):
    with pytest.raises(error, match=message):
        load_engine("no/such-model", **options)


def test_a_wide_draft_gets_five_bits_on_avx2_and_still_agrees(tmp_path, monkeypatch):
    model = tiny_checkpoint(tmp_path, hidden_size=512, num_hidden_layers=1)
    target = load_engine(model, device="cpu")
    monkeypatch.setattr("specstep.assembly.current_path", lambda: "avx512_vnni")
    assert load_engine(model, draft_for=target).quantization == "int8"
    monkeypatch.setattr("specstep.assembly.current_path", lambda: "avx2")
    draft, tokens = load_engine(model, draft_for=target), random_tokens(40)
    assert draft.quantization == "int5" and 5.5 < draft.bits_per_weight < 7
    # So its rows are guessed to stop being free sooner.
    assert PassCost.of(draft).curve.free_rows < PassCost.of(target).curve.free_rows
    ours, theirs = (fresh_logits(engine, tokens) for engine in (draft, target))
    assert 0.01 < (ours - theirs).norm() / theirs.norm() < 0.15
