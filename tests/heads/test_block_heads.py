"""What only DFlash and DSpark have: their layouts, and a block that reaches past its drafts."""

import json
import shutil

import pytest
import torch

from specstep import LLM, LlmRequest, ModelLoadError, SamplingParams, load_engine
from specstep.core.feed import Feed
from specstep.models.heads import block
from support.block_heads import ALL, BLOCK_SIZE, MASK, RANK, WINDOW, block_head, speculators, z_lab
from support.heads import FEW_TOKENS, assert_drafts_follow, head_executor
from support.native import random_tokens

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")

USUAL = [(WINDOW - 1, 0), (ALL, ALL)]
LAYOUTS = {
    "z-lab's default layers, not causal, with bent logits": (
        z_lab(is_causal=False, nested={"output_multiplier": 0.7, "final_logit_softcapping": 2.0}),
        {
            "taps": [2, 5],
            "reaches": [(WINDOW - 1, WINDOW - 1), (ALL, ALL)],
            "bend": lambda logits: 2 * (0.35 * logits).tanh(),
        },
    ),
    "SpecForge's DSpark, causal and gated": (
        z_lab(
            "DSparkDraftModel",
            {"target_layer_ids": [3], "markov_rank": RANK, "markov_head_type": "gated"},
            is_causal=True,
        ),
        {"taps": [4], "reaches": [USUAL[0], (ALL, 0)], "first_slot": 0, "markov": "gated"},
    ),
    "DeepSpec's": (
        z_lab(
            "Qwen3DSparkModel",
            dflash_config=None,
            layer_types=["full_attention"] * 2,
            mask_token_id=MASK,
            target_layer_ids=[0, 4],
            markov_rank=0,
        ),
        {"taps": [1, 5], "reaches": [(ALL, ALL)] * 2, "first_slot": 0, "own": True},
    ),
    "speculators' default layers, not causal": (
        speculators("dflash", sliding_window_non_causal=True),
        {"taps": [2, 3, 4], "reaches": [(WINDOW, WINDOW), (ALL, ALL)]},
    ),
    "speculators' DSpark that skips the anchor": (
        speculators("dspark", sample_from_anchor=False),
        {"taps": [2, 3, 4], "reaches": [(WINDOW, 0), (ALL, ALL)], "markov": "vanilla"},
    ),
}


def request(prompt, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, allowed_token_ids=FEW_TOKENS)
    return LlmRequest(0, prompt, params, cache_salt="")


def engine_after(head, tokens, **options):
    """Returns the head's engine, once the target has run all but the last token."""
    target = load_engine(head.target, device="cpu", **options)
    engine = load_engine(head.draft, draft_for=target, quantization=None)
    feed = Feed(0, tokens, len(tokens) - 1, cache_salt="", hidden_layers=engine.hidden_layers)
    engine.observe([feed], target.forward([feed]))
    return engine


def assert_rows(logits, head, tokens, paths, **options):
    expected = torch.stack([head.reference(tokens, path, **options) for path in paths])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_draft_of_a_block_in_each_layout(tmp_path, layout):
    torch.manual_seed(0)
    config, meaning = LAYOUTS[layout]
    head, tokens = block_head(tmp_path, config, **meaning), random_tokens(11)
    engine = engine_after(head, tokens)
    assert engine.max_draft_len == BLOCK_SIZE - meaning.get("first_slot", 1)
    paths = [random_tokens(BLOCK_SIZE, 1)[:depth] for depth in range(engine.max_draft_len)]
    logits = torch.cat([engine.forward([Feed(0, tokens, 11, path)]) for path in paths])
    assert_rows(logits, head, tokens, paths)
    with pytest.raises(ValueError, match=f"holds {engine.max_draft_len} drafts"):
        engine.forward([Feed(0, tokens, 11, [0] * engine.max_draft_len)])


def test_one_pass_serves_a_tree_and_drafts_that_the_host_has_not_seen(heads, monkeypatch):
    head, tokens = heads("dspark"), random_tokens(9)
    engine = engine_after(head, tokens)
    assert engine.reserve(Feed(0, tokens, 9), 1)
    engine.forward([Feed(0, tokens, 9)]).zero_()
    engine.network.run_block = engine.network.cache_context = None
    tree = Feed(0, tokens, 9, [5, 6, 7, 8, 9], num_logits=4, parents=[-1, 0, -1, 2, 3])
    assert_rows(engine.forward([tree]), head, tokens, [[5, 6], [7], [7, 8], [7, 8, 9]])

    monkeypatch.setattr(block, "drafts_on_device", lambda feed: True)
    unseen = Feed(0, tokens, 9, torch.tensor([3, 4]), num_logits=3)
    assert_rows(engine.forward([unseen]), head, tokens, [[], [3], [3, 4]])


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_block_is_cut_short_at_the_context_limit(heads, kind):
    head, tokens = heads(kind), random_tokens(30)
    engine = engine_after(head, tokens, max_seq_len=32)
    assert not engine.reserve(Feed(0, tokens, 30), 3)
    logits = engine.forward([Feed(0, tokens, 30, [1], num_logits=2)])
    assert_rows(logits, head, tokens, [[], [1]], size=3)
    with LLM(head.target, draft=head.draft, draft_len=5, max_seq_len=32) as llm:
        params = SamplingParams(allowed_token_ids=FEW_TOKENS)
        results = llm.generate([tokens[:length] for length in range(25, 31)], params)
    assert [len(result.outputs[0].token_ids) for result in results] == [7, 6, 5, 4, 3, 2]
    assert all(result.speculation.drafted for result in results[:4])


def test_a_target_in_transformers_lends_the_masks_embedding(heads):
    head, tokens = heads("dflash"), random_tokens(9)
    engine = engine_after(head, tokens, backend="transformers")
    assert_rows(engine.forward([Feed(0, tokens, 9, [4], num_logits=2)]), head, tokens, [[], [4]])


def test_a_block_without_pages_costs_only_its_drafts(heads):
    head = heads("dspark")
    executor, one = head_executor(head, draft_len=1, kv_cache_tokens=32), request([1] * 12, 4)
    executor.engine.forward([Feed(1, [3], 1)])
    assert not assert_drafts_follow(head.reference, executor, [one])
    assert len(one.output_token_ids) == 4 and not executor.stats.preemptions

    executor.engine.free(1)
    assert assert_drafts_follow(head.reference, executor, [request([1] * 12, 4)])


def test_a_published_page_is_never_written(heads):
    head, shared = heads("dflash"), random_tokens(16)
    engine = engine_after(head, [*shared, 1])
    assert not engine.reserve(Feed(0, shared, 16))
    target, tokens, written = engine.host.target, [*shared, 2, 3], []
    cache_context = engine.network.cache_context

    def note_positions(taps, batch, wanted):
        written.extend(batch.positions.tolist())
        return cache_context(taps, batch, wanted)

    engine.network.cache_context = note_positions
    feed = Feed(1, tokens, 17, cache_salt="", hidden_layers=engine.hidden_layers)
    engine.observe([feed], target.forward([feed]))
    assert_rows(engine.forward([Feed(1, tokens, 18)]), head, tokens, [[]])
    assert written == [16]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"markov_head_type": "rnn"}, "markov_head_type='rnn' is not supported"),
        ({"conv_kernel_size": 2}, "conv_kernel_size=2 is not supported"),
        ({"dflash_config": {"context_window": 9}}, "context_window=9 is not supported"),
        ({"dflash_config": [1]}, "dflash_config must be an object"),
        ({"dflash_config": {"target_layer_ids": [1, 2, 3]}}, "mask_token_id must be an integer"),
        ({"dflash_config": {"mask_token_id": 0}}, "reads 3 of the target's layers, not 2"),
        ({"block_size": 1}, "block_size must be an integer from 2"),
        ({"is_causal": "no"}, "is_causal must be one of"),
        ({"sliding_window": None}, "sliding_window must be an integer"),
        ({"markov_rank": 4}, "lack the tensor markov_head.markov_w1"),
        ({"num_target_layers": 36}, "a depth of 36, but .* has 7"),
        (None, "mask_embedding.pt is not supported"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(heads, tmp_path, config, message):
    head = heads("dflash")
    draft = shutil.copytree(head.draft, tmp_path / "head")
    stored = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(stored | (config or {})))
    if config is None:
        (draft / "mask_embedding.pt").touch()
    with pytest.raises(ModelLoadError, match=message):
        LLM(head.target, draft=draft)
