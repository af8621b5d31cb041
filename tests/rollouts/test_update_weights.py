"""After `update_weights` a model has the bits of a fresh load, and after a refusal its old ones."""

import pytest
import torch

from specstep import LLM, SamplingParams, SpecstepError
from specstep.ops.repacking import Repacker
from support.checkpoints import tiny_checkpoint
from support.families import save_model, tiny_model
from support.gguf_files import write_gguf
from support.heads import HEADS
from support.mtp import mtp_model
from support.pairs import engines, is_idle
from support.updates import PROMPT, draft_logits, logits, saved_with, stored, trained

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")

LAYER = "model.layers.1."
UP, NORM = f"{LAYER}mlp.up_proj.weight", "model.norm.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(model, **options):
    return LLM(model, **{"device": "cpu", "kv_cache_tokens": 256, "draft_len": 0} | options)


@pytest.mark.parametrize(
    ("backend", "quantization"),
    [("native", None), ("native", "int8"), ("native", "int4"), ("transformers", "int4")],
)
def test_whole_and_partial_updates_equal_fresh_loads(tmp_path, backend, quantization):
    shape = {"intermediate_size": 88, "attention_bias": True, "mlp_bias": True, "vocab_size": 270}
    model = tiny_checkpoint(tmp_path / "old", dtype=torch.bfloat16, **shape)
    options = {"backend": backend, "quantization": quantization}
    llm, first, second = load(model, **options), trained(stored(model)), trained(stored(model), 2)
    before = logits(llm)

    llm.update_weights(first)
    assert (
        before != logits(llm) == logits(load(saved_with(model, tmp_path / "1", first), **options))
    )

    ends = ("q_proj.weight", "v_proj.weight", "k_proj.bias", "up_proj.weight", "down_proj.bias")
    some = {name: tensor for name, tensor in second.items() if name.endswith(ends)}
    llm.update_weights(some)
    assert logits(llm) == logits(load(saved_with(model, tmp_path / "2", first | some), **options))

    for name, tensor in stored(model).items():
        llm.update_weights([(name, tensor.double())])
    assert logits(llm) == before


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss", "mamba2", "qwen3"])
def test_a_trainers_parameters_are_taken_by_their_names(tmp_path, family):
    llm = load(save_model(tiny_model(family), tmp_path / "old"))
    trainer = tiny_model(family, seed=1)
    expected = logits(load(save_model(trainer, tmp_path / "new")))
    llm.update_weights(trainer.named_parameters())
    assert logits(llm) == expected
    llm.update_weights(trainer.state_dict())
    trainer.requires_grad_(False).get_input_embeddings().weight.zero_()
    assert logits(llm) == expected


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_gguf_file_takes_updates_unless_it_is_quantised(pair, tmp_path, backend):
    plain, rounded = (write_gguf(pair.target, tmp_path / f"{k}.gguf", k) for k in ("F32", "Q8_0"))
    new = stored(pair.draft)
    llm = load(plain, draft=rounded, draft_len=2, backend=backend)
    with pytest.raises(ValueError, match=r"the draft was stored quantised \(GGUF Q8_0\)"):
        llm.update_weights(new, draft=True)
    with pytest.raises(ValueError, match="the target was stored quantised"):
        load(rounded, backend=backend).update_weights(new)
    llm.update_weights(new)
    fresh = load(write_gguf(pair.draft, tmp_path / "new.gguf"), backend=backend)
    assert logits(llm, 1) == logits(fresh, 1)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_dtype_decides_how_much_of_a_trainers_float32_is_kept(tmp_path, backend):
    model = tiny_checkpoint(tmp_path / "old", dtype=torch.bfloat16)
    new = trained({name: tensor.float() for name, tensor in stored(model).items()})
    folder, results = saved_with(model, tmp_path / "new", new), []
    for dtype in ("float32", "float16"):
        llm = load(model, dtype=dtype, backend=backend)
        llm.update_weights(new)
        results.append(logits(llm))
        assert results[-1] == logits(load(folder, dtype=dtype, backend=backend))
    assert results[0] != results[1]


def test_a_model_object_is_left_as_it_is():
    model, other = tiny_model("llama"), tiny_model("llama", seed=1)
    with torch.inference_mode():
        llm = load(model)
    llm.update_weights(other.state_dict())
    assert logits(llm) == logits(load(other))
    assert all(map(torch.equal, model.parameters(), tiny_model("llama").parameters()))


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_tied_matrix_has_both_names_and_one_value(tmp_path, backend):
    model = tiny_checkpoint(tmp_path / "old", tie_word_embeddings=True)
    llm, new = load(model, backend=backend), trained(stored(model))[EMBEDDING]
    before = logits(llm)
    with pytest.raises(ValueError, match="differ, but are one tensor"):
        llm.update_weights({EMBEDDING: new, HEAD: new + 1})
    llm.update_weights({HEAD: new})
    fresh = load(saved_with(model, tmp_path / "new", {EMBEDDING: new}), backend=backend)
    assert logits(llm) == logits(fresh)
    llm.update_weights(dict.fromkeys((EMBEDDING, HEAD), stored(model)[EMBEDDING]))
    assert logits(llm) == before


def test_an_iterator_may_reuse_one_buffer(pair, tmp_path):
    new, buffer = trained(stored(pair.target)), torch.empty(2**15)
    pairs = ((name, buffer[: t.numel()].view(t.shape).copy_(t)) for name, t in new.items())
    llm = load(pair.target)
    llm.update_weights(pairs)
    assert logits(llm) == logits(load(saved_with(pair.target, tmp_path, new)))


def test_a_refused_update_changes_nothing(pair):
    llm, new = load(pair.target), trained(stored(pair.target))
    before = logits(llm)

    def breaking_off():
        yield from new.items()
        raise OSError("the trainer has gone")

    with pytest.raises(OSError, match="the trainer has gone"):
        llm.update_weights(breaking_off())
    for name, tensor, message in (
        (f"module.{UP}", new[UP], f"no tensor 'module.{UP}'; the nearest is '{UP}'"),
        ("model.layers.2.mlp.up_proj.weight", new[UP], "the target has no tensor"),
        (UP, new[UP].T, r"must have the shape \[96, 64\], not \[64, 96\]"),
        (UP, new[UP].to(torch.int8), "not torch.int8"),
        (UP, new[UP].to("meta"), "holds its values"),
        (UP, new[UP].numpy(), "must be a tensor"),
    ):
        for form in (dict, lambda tensors: iter(tensors.items())):
            with pytest.raises(ValueError, match=message):
                llm.update_weights(form(new | {name: tensor}))
    for weights in (None, "folder", [new[UP]], [(UP, new[UP])] * 2):
        with pytest.raises(ValueError, match=r"weights must be|given twice"):
            llm.update_weights(weights)
    with pytest.raises(ValueError, match="can be read only once"):
        llm.update_weights(iter([]))
    with pytest.raises(ValueError, match="needs a draft model"):
        llm.update_weights(new, draft=True)
    llm.update_weights({f"{LAYER}self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert logits(llm) == before


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_rounding_does_not_hide_a_trainer_that_has_diverged(pair, quantization):
    llm, good = load(pair.target, quantization=quantization), stored(pair.target)[UP]
    before = logits(llm)
    for value in (torch.nan, torch.inf):
        llm.update_weights({UP: good.clone().put_(torch.tensor(5), torch.tensor(value))})
        assert "NaN" in llm.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].error
    llm.update_weights({UP: good})
    assert logits(llm) == before


def test_nothing_runs_after_a_failed_write_until_it_is_repeated(pair, tmp_path, monkeypatch):
    llm, new = load(pair.target), trained(stored(pair.target))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Repacker, "write", lambda *_: 1 / 0)
        llm.update_weights(new)
    llm.update_weights({NORM: new[NORM]})
    with pytest.raises(SpecstepError, match="update_weights failed while it wrote"):
        llm.generate("a")
    llm.update_weights(new)
    assert logits(llm) == logits(load(saved_with(pair.target, tmp_path, new)))


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_running_request_goes_on_under_the_new_weights(pair, tmp_path, backend):
    llm = load(pair.target, draft=pair.draft, draft_len=3, backend=backend)
    new = trained(stored(pair.target))
    stream = llm.stream(PROMPT, SamplingParams(max_tokens=20, ignore_eos=True))
    old = [token for _ in range(3) for token in next(stream).outputs[0].token_ids]
    llm.update_weights(new)
    rest = [token for part in stream for token in part.outputs[0].token_ids]
    params = SamplingParams(max_tokens=20 - len(old), ignore_eos=True)
    [fresh] = load(saved_with(pair.target, tmp_path, new)).generate(PROMPT + old, params)
    assert rest == fresh.outputs[0].token_ids and not engines(llm)[0].cache_usage


def test_a_draft_model_is_updated_alone(pair, tmp_path):
    llm, new = load(pair.target, draft=pair.draft, draft_len=2), trained(stored(pair.draft))
    target, before = logits(llm), draft_logits(llm)
    llm.update_weights(new, draft=True)
    fresh = load(pair.target, draft=saved_with(pair.draft, tmp_path, new), draft_len=2)
    assert before != draft_logits(llm) == draft_logits(fresh)
    assert logits(llm) == target and is_idle(llm)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3", {}),
        ("eagle1", {}),
        ("eagle1", {"backend": "transformers"}),
        ("dflash", {}),
        ("dflash", {"backend": "transformers"}),
        ("dspark", {}),
    ],
    ids=str,
)
def test_a_head_follows_its_target_and_takes_its_own_tensors(tmp_path, kind, options):
    head, options = HEADS[kind](tmp_path / "old"), options | {"draft_len": 2}
    llm = load(head.target, draft=head.draft, **options)
    new, own = trained(stored(head.target)), trained(stored(head.draft))
    target, before = saved_with(head.target, tmp_path / "target", new), draft_logits(llm)
    llm.update_weights(new)
    assert before != draft_logits(llm) == draft_logits(load(target, draft=head.draft, **options))
    llm.update_weights(own, draft=True)
    fresh = load(target, draft=saved_with(head.draft, tmp_path / "head", own), **options)
    assert draft_logits(llm) == draft_logits(fresh)
    if "d2t" in own:
        with pytest.raises(ValueError, match="'d2t' cannot change"):
            llm.update_weights({"d2t": own["d2t"] + 1}, draft=True)


@pytest.mark.parametrize("family", ["mimo", "glm4_moe"])
def test_a_checkpoints_tensors_update_its_mtp_layer_too(tmp_path, family):
    folder = tmp_path / "old"
    model = (HEADS[family](folder) if family in HEADS else mtp_model(folder, family)).target
    llm, new = load(model, draft="mtp", draft_len=2), trained(stored(model))
    if family == "glm4_moe":  # Its layer is stored with copies of these.
        new["model.layers.2.embed_tokens.weight"] = new[EMBEDDING]
        new["model.layers.2.shared_head.head.weight"] = new[HEAD]
    llm.update_weights(new)
    fresh = load(saved_with(model, tmp_path / "new", new), draft="mtp", draft_len=2)
    assert draft_logits(llm) == draft_logits(fresh)
    plain = load(model)
    plain.update_weights(new)
    assert logits(plain, 1) == logits(fresh, 1)
