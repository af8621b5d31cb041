import json
import re
from pathlib import Path

import pytest
import torch

from specstep import LLM, SamplingParams
from support.checkpoints import table_checkpoint
from support.families import save_model, tiny_model

COUNTING = 5 * torch.eye(10).roll(1, dims=1)


def with_generation_config(folder, **values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


def test_recommended_sampling_values_apply_only_when_asked_for(tmp_path):
    values = {"temperature": 3.0, "top_k": 4, "repetition_penalty": 1.1}
    folder = table_checkpoint(tmp_path, COUNTING)
    llm = LLM(with_generation_config(folder, do_sample=True, max_new_tokens=7, **values))
    assert llm.generate("a", SamplingParams(max_tokens=9))[0].outputs[0].text == "bcdefghij"
    assert llm.get_default_sampling_params() == SamplingParams(max_tokens=7, **values)
    assert llm.get_default_sampling_params(top_k=2, seed=1).top_k == 2


@pytest.mark.parametrize(
    ("values", "is_greedy"),
    [({}, True), ({"do_sample": False, "top_p": 0.9}, True), ({"do_sample": True}, False)],
)
def test_the_recommended_values_follow_do_sample(tmp_path, values, is_greedy):
    llm = LLM(with_generation_config(table_checkpoint(tmp_path, COUNTING), **values))
    assert llm.get_default_sampling_params().is_greedy == is_greedy


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_any_of_several_eos_ids_ends_the_output(tmp_path, backend):
    folder = with_generation_config(table_checkpoint(tmp_path, COUNTING), eos_token_id=[3, 8])
    results = LLM(folder, draft=folder, draft_len=4, backend=backend).generate(["a", "e"])
    assert [result.outputs[0].token_ids for result in results] == [[1, 2, 3], [5, 6, 7, 8]]


def test_a_model_object_brings_its_own_defaults_and_chat_template(tmp_path):
    model = tiny_model("gpt2")
    model.generation_config.update(do_sample=True, top_p=0.5)
    llm = LLM(model, tokenizer=save_model(model, tmp_path))
    [result] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == [257, *b"user\nHi", 256, 257, *b"assistant\n"]
    assert llm.get_default_sampling_params() == SamplingParams(temperature=1, top_p=0.5)


@pytest.mark.parametrize("draft_len", ["4", '"auto"'])
def test_the_manuals_own_drafter_runs(tmp_path, draft_len):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    [example] = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "(Drafter)" in code
    ]
    folder = table_checkpoint(tmp_path, COUNTING, tokens=[*"0123456789"])
    example = re.sub(r'"HuggingFaceTB/[^"]+"', repr(str(folder)), example)
    names = {}
    exec(example.replace("draft_len=4", f"draft_len={draft_len}"), names)
    assert names["result"].outputs[0].text == ("3456789012" * 3)[:24]
    assert names["result"].speculation.accepted > 0
