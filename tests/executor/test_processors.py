"""A `logits_processor` gives the same text with speculation as without."""

import pytest
import torch
import transformers

from specstep import LLM, SamplingParams
from support.checkpoints import EOS_ID
from support.pairs import visible

DRAFTS = [("draft", 4), ("draft", "auto"), ("target", 4), ("ngram", 4)]


class EndsAfter:
    def __init__(self, count):
        self.count, self.seen = count, []

    def __call__(self, tokens, logits):
        self.seen.append(list(tokens))
        logits[EOS_ID] = 1000 if len(self.seen) == self.count else -1000


@pytest.mark.parametrize(("draft", "draft_len"), DRAFTS)
@pytest.mark.parametrize("verification", ["auto", "rejection"])
def test_it_is_called_once_for_each_output_token_in_order(pair, draft, draft_len, verification):
    options = [
        {},
        {"temperature": 0.7},
        {"temperature": 1, "seed": 2, "logprobs": 1},
        {"max_tokens": 7},
        {"allowed_token_ids": [97, 98, EOS_ID], "stop": ["bb", "aaa"], "temperature": 2},
    ]
    processors = [EndsAfter(12) for _ in options]
    params = [
        SamplingParams(logits_processor=processor, **own)
        for processor, own in zip(processors, options, strict=True)
    ]
    draft = getattr(pair, draft, draft)
    settings = {"draft_len": draft_len, "verification": verification, "random_seed": 0}
    with LLM(pair.target, draft=draft, max_num_tokens=8, **settings) as llm:
        results = llm.generate(["abababab"] * len(params), params)
    for result, processor in zip(results, processors, strict=True):
        prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
        assert processor.seen == [prompt + output[:end] for end in range(len(output))]
    assert [len(result.outputs[0].token_ids) for result in results[:4]] == [12, 12, 12, 7]


@pytest.mark.parametrize(("prompts", "n"), [(["abababab", "cd"], 1), (["abababab"], 3)])
def test_requests_that_share_one_take_turns_as_in_plain_decoding(pair, prompts, n):
    def run(draft):
        options = {"temperature": 1, "seed": 0, "n": n, "max_tokens": 20}
        with LLM(pair.target, draft=draft, draft_len=4) as llm:
            return llm.generate(prompts, SamplingParams(logits_processor=EndsAfter(24), **options))

    assert visible(run(pair.draft)) == visible(run(None))


def test_transformers_processors_and_lists_give_transformers_own_text(pair):
    def processors():
        return [
            transformers.NoRepeatNGramLogitsProcessor(2),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
        ]

    def ban_eos(token_ids, logits):
        logits[EOS_ID] = -torch.inf

    model = transformers.AutoModelForCausalLM.from_pretrained(pair.target)
    listed = transformers.LogitsProcessorList(processors())
    expected = model.generate(
        torch.tensor([[5, 6]]), logits_processor=listed, max_new_tokens=30, min_new_tokens=30
    )
    with LLM(pair.target, draft=pair.draft, draft_len=4) as llm:
        for given in ([ban_eos, *processors()], (ban_eos, listed)):
            [result] = llm.generate([5, 6], SamplingParams(logits_processor=given, max_tokens=30))
            assert result.outputs[0].token_ids == expected[0, 2:].tolist()


def test_a_stateless_one_also_guides_the_drafts(pair):
    def rotate(tokens, logits):
        return logits.roll(len(tokens))

    params = SamplingParams(logits_processor=rotate, max_tokens=30, ignore_eos=True)
    with LLM(pair.target, draft=pair.target, draft_len=4, draft_quantization=None) as llm:
        [careful] = llm.generate("a", params)
        rotate.stateless = True
        [guided] = llm.generate("a", params)
    assert visible([guided]) == visible([careful])
    assert guided.speculation.acceptance_rate == 1 > careful.speculation.acceptance_rate
