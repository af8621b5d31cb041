"""Targets on the transformers back end give their hidden states, and take heads."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from specstep import (
    LLM,
    LlmRequest,
    ModelDrafter,
    ModelLoadError,
    PyExecutor,
    SamplingParams,
    SpecstepError,
    load_engine,
)
from specstep.audit.head import check_head
from specstep.core.feed import FINAL_NORM, Feed
from specstep.models.bridge.runner import Mode
from support.engines import make_sampler
from support.families import tiny_model
from support.heads import FEW_TOKENS, assert_drafts_follow, head_executor, target_states
from support.native import random_tokens
from support.pairs import engines, visible
from support.recorded_runs import engine_for

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")

LAYERS = [0, 1, 2, FINAL_NORM]


def requests(lengths, max_tokens):
    params = SamplingParams(
        max_tokens=max_tokens, allowed_token_ids=FEW_TOKENS, temperature=2, seed=0
    )
    return [LlmRequest(i, random_tokens(n, i), params) for i, n in enumerate(lengths)]


@torch.no_grad()
def states_around_norms(model, norms, tokens):
    """Each of `LAYERS` is the input of a norm, or the output of the last one."""
    seen = []
    hooks = [
        model.get_submodule(name).register_forward_hook(lambda _, x, y: seen.append((x[0], y)))
        for name in norms
    ]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return dict(zip(LAYERS, [*(x[0] for x, _ in seen), seen[-1][1][0]], strict=True))


@pytest.mark.parametrize(
    ("family", "mode", "layer_norm", "last_norm"),
    [
        ("gpt2", Mode.SINGLY, "transformer.h.{}.ln_1", "transformer.ln_f"),
        ("gpt2", Mode.UNCACHED, "transformer.h.{}.ln_1", "transformer.ln_f"),
        ("gemma2", None, "model.layers.{}.input_layernorm", "model.norm"),
        ("mamba2", None, "backbone.layers.{}.norm", "backbone.norm_f"),
    ],
)
def test_a_pass_gives_the_states_of_every_token_that_ran(family, mode, layer_norm, last_norm):
    model, texts = tiny_model(family), [random_tokens(30, seed) for seed in range(2)]
    norms = [*map(layer_norm.format, range(2)), last_norm]
    expected = [states_around_norms(model, norms, text) for text in texts]
    engine = engine_for(model)
    engine.runner.mode = mode or engine.runner.mode

    def check(*parts):
        feeds = [
            Feed(i, texts[i], n, texts[i][n : n + k], k, hidden_layers=LAYERS)
            for i, (n, k) in enumerate(parts)
        ]
        missing = [range(engine.num_cached(feed.request_id), feed.length) for feed in feeds]
        output = engine.forward(feeds)
        assert list(output.positions) == missing
        assert len(output.logits) == sum(feed.num_logits for feed in feeds)
        for layer in LAYERS:
            wanted = [own[layer][list(at)] for own, at in zip(expected, missing, strict=True)]
            torch.testing.assert_close(
                output.hidden_states[layer], torch.cat(wanted), atol=1e-4, rtol=1e-4
            )

    check((13, 0), (9, 0))
    check((14, 3), (9, 0))
    engine.truncate(0, 15)
    engine.truncate(1, 4)  # A window or a recurrent state forgets all.
    check((17, 2), (11, 1))
    assert (engine.hidden_size, engine.num_layers) == (32, 2)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    with pytest.raises(ValueError, match="hidden_layers must be from 0 to 2"):
        engine.forward([Feed(5, [1], 1, hidden_layers=[3])])


def test_a_model_whose_layers_cannot_be_found_is_refused_by_name(heads):
    class Stack(nn.Sequential):
        pass

    head = heads("eagle1")
    model, _ = target_states(head.target)
    model.model.layers = Stack(*model.model.layers)
    with pytest.raises(ModelLoadError, match="LlamaForCausalLM cannot be read: its list of layers"):
        LLM(model, draft=head.draft)


def test_a_model_whose_last_state_has_another_width_is_refused_by_name():
    engine = engine_for(tiny_model("opt", word_embed_proj_dim=16))
    with pytest.raises(SpecstepError, match=r"OPTForCausalLM .* at layer norm"):
        engine.forward([Feed(0, [1, 2], 2, hidden_layers=[FINAL_NORM])])


def test_each_draft_with_chunks_and_preemption(heads):
    head = heads("eagle3")
    executor = head_executor(head, max_num_tokens=9, kv_cache_tokens=48, backend="transformers")
    assert assert_drafts_follow(head.reference, executor, requests((1, 14, 17), 14), every=4) > 2
    assert executor.stats.preemptions
    assert not executor.drafter.draft_engine.cache.sequences
    assert all(engine.cache_usage == 0 for engine in executor.engines)


def test_a_full_cache_of_the_heads_costs_only_drafts(heads):
    head, outputs = heads("eagle1"), []
    for limit in (None, 16):
        target = load_engine(head.target, device="cpu", backend="transformers")
        engine = load_engine(head.draft, draft_for=target, quantization=None, kv_cache_tokens=limit)
        sampler, batch = make_sampler(), requests((10, 40, 10), 12)
        executor = PyExecutor(target, sampler, ModelDrafter(engine, sampler, 2), max_num_tokens=16)
        assert assert_drafts_follow(head.reference, executor, batch, every=3)
        assert engine.cache_usage == 0
        outputs.append([request.tokens for request in batch])
    assert [request.speculation.drafted > 0 for request in batch[:2]] == [True, False]
    assert outputs[0] == outputs[1]


def test_a_model_object_takes_an_int8_head_and_its_audit(heads):
    head = heads("eagle1")
    model, _ = target_states(head.target)
    params = SamplingParams(max_tokens=12, temperature=2, seed=1, allowed_token_ids=FEW_TOKENS)
    with LLM(model) as plain:
        expected = visible(plain.generate(["a", "one two"], params))
    with LLM(model, draft=head.draft, draft_len=3, device="cpu") as llm:
        assert visible(llm.generate(["a", "one two"], params)) == expected
        [finding] = check_head(llm, ["a"])
        assert not any(engine.cache_usage for engine in engines(llm))
        stored = load_file(head.draft / "model.safetensors")
        size = sum(tensor.nbytes for tensor in (*stored.values(), model.lm_head.weight))
        assert engines(llm)[1].weight_bytes < size / 2
    assert all(f"from {layers}" in finding.detail for layers in ("norm", "3", "2"))


def test_mimo_loads_natively_without_a_word_from_transformers(heads, caplog, monkeypatch):
    folder = heads("mimo").target
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked about remote code"))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        assert load_engine(folder).tokenizer.encode("a", add_special_tokens=False)
    assert not caplog.text
