import json
import logging
import os
import shutil
from unittest.mock import Mock

import pytest
import torch

from specstep import LLM, LlmRequest, ModelLoadError, SamplingParams, SpecstepError, load_engine
from specstep.audit import audit_llm
from specstep.models.files import ModelFiles
from specstep.models.heads.stored import StoredHead
from support.checkpoints import tiny_checkpoint
from support.cli import specstep
from support.engines import run
from support.heads import DEPTH, head_executor, write_head
from support.pairs import engines


def copy_of(head, path, change=dict, **config):
    stored = json.loads((head.draft / "config.json").read_text())
    tensors = torch.load(head.draft / "pytorch_model.bin")
    return write_head(path, stored | config, change(tensors))


def nested(*layers):
    return {"eagle_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}}


@pytest.mark.parametrize(
    ("config", "given", "read"),
    [
        ({}, None, "2,3,4"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}, None, "1,3,5"),
        (nested(1, 3, 5), None, "2,4,6"),
        (nested(2, 3, 5), None, "2,3,5"),
        (nested(4, 5, 7), None, "4,5,7"),
        (nested(5, 1, 3), None, "2,4,6"),
        (nested(), None, "2,3,4"),
        (nested("x"), [1, 2, 3], "1,2,3"),
        ({"target_layer_ids": [0, 1, 2]}, None, "1,2,3"),
        (nested(1, 3, 5), [0, 7, "norm"], "0,7,norm"),
    ],
)
def test_the_layers_that_are_read_are_logged(heads, tmp_path, caplog, config, given, read):
    head = heads("eagle3")
    with caplog.at_level(logging.INFO, "specstep"):
        LLM(head.target, draft=copy_of(head, tmp_path, **config), draft_layers=given).shutdown()
    assert f"reads draft_layers={read}" in caplog.text


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"num_attention_heads": 2}, "hidden size of 64, but .* has 32"),
        ({"vocab_size": 100}, "vocabulary of 258, but .* has 100"),
        ({"num_hidden_layers": 4}, "after 6 layers, but the target has 4"),
    ],
)
def test_a_head_for_another_target_is_refused_with_both_values(heads, tmp_path, target, message):
    draft = copy_of(heads("eagle3"), tmp_path / "head", **nested(1, 2, 5))
    with pytest.raises(ModelLoadError, match=message):
        LLM(
            tiny_checkpoint(tmp_path / "target", **{"num_hidden_layers": DEPTH} | target),
            draft=draft,
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"d2t": t["d2t"] + 200}, "d2t does not give 100 different tokens"),
        (lambda t: t | {"d2t": t["d2t"].float()}, "d2t must hold 100 integers"),
        (lambda t: {k: v for k, v in t.items() if k != "d2t"}, "lack the tensor d2t"),
        (lambda t: t | {"gate.weight": torch.ones(1)}, "gate.weight.*unused"),
        (lambda t: t | {"fc.weight": torch.tensor(1.0)}, r"fc.weight has the shape \[\]"),
        (lambda t: t | {"fc.weight": torch.ones(64, 9)}, r"fc.weight has the shape \[64, 9\]"),
        (lambda t: t | {"model.fc.weight": t["fc.weight"]}, "fc.weight under two names"),
        (lambda t: t | {"midlayer.self_attn.kv_b_proj.weight": torch.ones(1)}, "MLA"),
    ],
)
def test_a_damaged_head_is_refused(heads, tmp_path, change, message):
    head = heads("eagle3")
    with pytest.raises(ModelLoadError, match=message):
        LLM(head.target, draft=copy_of(head, tmp_path, change))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["PEagleDraftModel"]}, "P-EAGLE.*not supported"),
        ({"speculators_model_type": "peagle"}, "P-EAGLE.*not supported"),
        ({"speculators_model_type": "mtp", "architectures": ["MTPDraftModel"]}, "MTP.*not supp"),
        ({"model_type": "medusa"}, "Medusa.*not supported"),
        ({"eagle_config": {"parallel_draft_step": 2}}, "parallel_draft_step"),
        ({"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm"),
        ({"eagle_config": {"use_input_layernorm_in_first_layer": False}}, "use_input_layernorm"),
        ({"eagle_config": {"norm_before_fc": True}}, "lack the tensor input_norm.weight"),
        ({"eagle_config": [1]}, "eagle_config must be an object"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"fc_norm": True}, "lack the tensor fc_norm.0.weight"),
        ({"norm_output": "false"}, "norm_output must be"),
        ({"draft_vocab_size": "100"}, "draft_vocab_size must be"),
        ({"layer_types": 1}, "layer_types must be"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(heads, tmp_path, config, message):
    head = heads("eagle3")
    with pytest.raises(ModelLoadError, match=message):
        LLM(head.target, draft=copy_of(head, tmp_path, **config))


@pytest.mark.parametrize(("depth", "is_fetched"), [(1, True), (2, False)])
def test_a_hub_models_weights_are_fetched_only_if_it_may_be_a_head(tmp_path, depth, is_fetched):
    files = ModelFiles(tiny_checkpoint(tmp_path, num_hidden_layers=depth))
    files.commit, files.find = "0" * 40, Mock(wraps=files.find)
    assert StoredHead.find(files) is None
    asked = {call.args[0] for call in files.find.call_args_list}
    assert bool(asked & {"model.safetensors", "pytorch_model.bin"}) == is_fetched


def test_a_pickle_runs_no_code(heads, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    head = heads("eagle3")
    draft = shutil.copytree(head.draft, tmp_path / "head")
    torch.save({"fc.weight": Payload()}, draft / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="more than tensors"):
        LLM(head.target, draft=draft)
    assert not (tmp_path / "ran").exists()


def test_what_needs_a_head_says_so(heads, pair):
    head = heads("eagle3")
    with pytest.raises(ModelLoadError, match="needs MTP layers"):
        LLM(pair.target, draft="mtp")
    with pytest.raises(ModelLoadError, match="can only be the draft"):
        LLM(head.draft)
    with pytest.raises(ModelLoadError, match="reads 3 of the target's layers, not 2"):
        LLM(head.target, draft=head.draft, draft_layers=[1, 2])
    for draft in (None, "ngram", pair.draft):
        with pytest.raises(ValueError, match="only to a draft that is a head"):
            LLM(pair.target, draft=draft, draft_layers=[1])


def test_a_head_is_int8_by_default_on_a_cpu(head):
    sizes = []
    for quantization in ("auto", None):
        with LLM(
            head.target, draft=head.draft, draft_quantization=quantization, device="cpu"
        ) as llm:
            sizes.append(engines(llm)[1].weight_bytes)
    assert sizes[0] < sizes[1] / 2


@pytest.mark.parametrize("draft_len", [1, "auto"])
def test_a_head_that_is_hardly_ever_right_is_warned_of_once(heads, draft_len):
    head = heads("eagle3")
    with LLM(head.target, draft=head.draft, draft_len=draft_len) as llm, pytest.warns() as caught:
        llm.generate("a", SamplingParams(max_tokens=120, ignore_eos=True, repetition_penalty=9))
    assert ["draft_layers=2,3,4" in str(warning.message) for warning in caught] == [True]


def test_a_second_head_takes_the_targets_pages_from_the_first(heads):
    head = heads("eagle3")
    executor = head_executor(head)
    load_engine(head.draft, draft_for=executor.engine)
    with pytest.raises(SpecstepError, match="another head"):
        run(executor, [LlmRequest(0, [1, 2])])


def test_the_command_line_names_the_layers(heads):
    head = heads("eagle3")
    flags = ("--model", head.target, "--draft", head.draft, "--draft-layers", "1,2,norm")
    assert "reads draft_layers=1,2,norm" in specstep("generate", "a", *flags, "--max-tokens", 2).err


@pytest.mark.filterwarnings("ignore:the target has kept")
def test_an_audit_tries_the_neighbouring_layers_and_leaves_the_head_as_it_was(heads):
    head = heads("eagle1")
    with LLM(head.target, draft=head.draft) as llm:
        report = audit_llm(llm, SamplingParams(temperature=0, max_tokens=4), prompts=["a"])
        assert engines(llm)[1].hidden_layers == [-1]
    assert all(f"from {layers}" in report.findings[-1].detail for layers in ("norm", "3", "2"))
    assert report.passed
