import pytest
import torch
from transformers import AutoModelForCausalLM

from specstep import LLM, SamplingParams

pytestmark = pytest.mark.real_model

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "In 1990, 猫 and the other scientists found that"]


def test_gpt2_with_distilgpt2_gives_transformers_own_greedy_text():
    with LLM(GPT2, draft=DISTILGPT2, draft_len=3) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=16))
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output]), use_cache=False).logits[0]
        assert output == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
        assert result.speculation.accepted >= 4


def test_distilgpt2_drafts_for_a_model_with_another_tokenizer():
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", draft=DISTILGPT2, draft_len=3) as llm:
        drafted, plain = (
            llm.generate(PROMPTS, SamplingParams(max_tokens=16, draft_len=k)) for k in (3, 0)
        )
    assert [r.outputs[0].text for r in drafted] == [r.outputs[0].text for r in plain]
    assert sum(result.speculation.accepted for result in drafted) >= 6
