import re

import pytest

from specstep import LLM, SamplingParams
from support.families import save_model
from support.manual import ROOT, run_examples
from support.updates import logits

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/usage.md", "docs/drafting.md", "docs/embedding.md"]
)
def test_a_pages_examples_run(page, pair):
    names = run_examples(page, pair.target, pair.draft)
    if request := names.get("request"):
        assert request.num_output_tokens == 40 and request.speculation.accepted
        return
    # The page's last call, made again without any draft.
    result, params = names["result"], names.get("params", SamplingParams(max_tokens=40))
    with LLM(pair.target) as llm:
        [plain] = llm.generate(result.prompt_token_ids, params)
    assert result.outputs[0].token_ids == plain.outputs[0].token_ids != []


def test_the_tensorrt_llm_script_streams_what_it_generates(pair, capsys):
    result = run_examples("docs/tensorrt-llm.md", pair.target, pair.draft, slice(1))["result"]
    [output] = result.outputs
    assert output.generation_logits.argmax(1).tolist() == output.token_ids
    assert len(output.token_ids) == 32 and result.speculation.accepted
    assert capsys.readouterr().out.endswith(f"])\n{output.text}")


def test_the_training_loop_ends_with_the_trainers_logits(pair, tmp_path):
    names = run_examples("docs/rollouts.md", pair.target, pair.draft)
    assert logits(names["llm"]) != logits(LLM(pair.draft))
    assert logits(names["llm"]) == logits(LLM(save_model(names["policy"], tmp_path)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
