"""A model's own MTP module drafts through transformers' layers."""

import json
import logging
import shutil
import sys
from functools import cache
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

from specstep import LLM, LlmRequest, ModelLoadError, SamplingParams, load_engine
from support.heads import FEW_TOKENS, Head, assert_drafts_follow, head_executor, write_head
from support.mtp import DEPTH, SHAPES, mtp_model
from support.native import random_tokens
from support.pairs import engines, visible

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")

BLOCK = f"model.layers.{DEPTH}."
MIMO_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class MiMoConfig(Qwen2Config):
    model_type = "mimo"

class MiMoForCausalLM(Qwen2ForCausalLM):
    config_class = MiMoConfig
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda family: mtp_model(tmp_path_factory.mktemp(family), family))


def params(max_tokens):
    return SamplingParams(
        max_tokens=max_tokens, allowed_token_ids=FEW_TOKENS, temperature=2, seed=1
    )


def requests(lengths, max_tokens):
    return [LlmRequest(i, random_tokens(n, i), params(max_tokens)) for i, n in enumerate(lengths)]


def changed(head, path, change=dict, **config):
    shutil.copytree(head.target, path, dirs_exist_ok=True)
    stored = json.loads((path / "config.json").read_text())
    return write_head(path, stored | config, change(load_file(head.target / "model.safetensors")))


@pytest.mark.parametrize("family", SHAPES)
def test_each_draft_of_a_batch_with_prompts_in_chunks(models, family):
    head, batch = models(family), requests((1, 7, 18), 6)
    executor = head_executor(head, max_num_tokens=11)
    assert assert_drafts_follow(head.reference, executor, batch, every=2) > 1
    assert sum(request.speculation.accepted for request in batch)
    assert all(engine.cache_usage == 0 for engine in executor.engines)
    assert not executor.drafter.draft_engine.network._caches


def test_after_steps_that_do_not_draft_and_after_preemption(models):
    head, lengths = models("glm4_moe"), cycle([2, 0, 0, 0, 0, 2])
    executor = head_executor(head, kv_cache_tokens=48)

    def set_length():
        executor.drafter.max_draft_len = next(lengths)

    batch = requests((12, 13), 20)
    assert assert_drafts_follow(head.reference, executor, batch, between_steps=set_length) > 4
    assert executor.stats.preemptions


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_seeded_output_with_int8_drafts_is_that_of_plain_decoding(models, family):
    head, prompts = models(family), ["a", "one two three"]
    with LLM(head.target, draft="mtp", draft_len=3, device="cpu") as llm:
        results = llm.generate(prompts, params(8))
        target, int8 = engines(llm)
        stored = load_engine("mtp", draft_for=target, quantization=None)
    with LLM(head.target, device="cpu") as plain:
        assert visible(results) == visible(plain.generate(prompts, params(8)))
    assert sum(result.speculation.accepted for result in results) > 1
    assert int8.weight_bytes < stored.weight_bytes


def test_the_first_of_several_modules_drafts_with_its_own_output_layer(models, tmp_path, caplog):
    def change(tensors):
        later = f"model.layers.{DEPTH + 1}."
        second = {k.replace(BLOCK, later): -v for k, v in tensors.items() if BLOCK in k}
        return tensors | second | {f"{BLOCK}shared_head.head.weight": -tensors["lm_head.weight"]}

    head = models("glm4_moe")
    folder = changed(head, tmp_path, change, num_nextn_predict_layers=2)
    with caplog.at_level(logging.INFO, "specstep"):
        executor = head_executor(Head(folder, "mtp", None))
    assert "has 2 MTP modules; the first" in caplog.text
    assert assert_drafts_follow(lambda *a: -head.reference(*a), executor, requests([5], 4))


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (dict, {"model_type": "glm4_moe_lite"}, "MTP layers of 'glm4_moe_lite', only those of"),
        (
            lambda t: {k: v for k, v in t.items() if f"{BLOCK}mlp.experts.3.up" not in k},
            {},
            f"lack the tensor {BLOCK}mlp.experts.3.up_proj.weight",
        ),
        (lambda t: t | {f"{BLOCK}gate.weight": torch.ones(1)}, {}, "gate.weight, which would be"),
        (lambda t: t | {f"{BLOCK}enorm.weight": torch.ones(3)}, {}, r"enorm.weight has .* \[3\]"),
    ],
)
def test_a_module_that_cannot_be_read_is_refused(models, tmp_path, change, config, message):
    with pytest.raises(ModelLoadError, match=message):
        LLM(changed(models("glm4_moe"), tmp_path, change, **config), draft="mtp")


def test_mimo_drafts_for_a_target_that_runs_its_own_code(heads, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    head = heads("mimo")
    classes = {"AutoConfig": "own.MiMoConfig", "AutoModelForCausalLM": "own.MiMoForCausalLM"}
    folder = changed(head, tmp_path / "mimo", auto_map=classes)
    (folder / "own.py").write_text(MIMO_CODE)
    executor = head_executor(Head(folder, "mtp", None), trust_remote_code=True)
    assert not executor.drafter.draft_engine.host.shares_pages
    assert assert_drafts_follow(head.reference, executor, requests((3, 18), 5))
