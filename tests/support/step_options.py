"""Options and drafters that between them reach every stage of a captured step."""

from specstep import SamplingParams
from support.heads import FEW_TOKENS
from support.pairs import is_idle

FEW = {"allowed_token_ids": FEW_TOKENS}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.2}
WITHOUT_PYTHON = [
    {"logprobs": 3, "prompt_logprobs": 1, "max_tokens": 40},
    FEW | PENALTIES | {"temperature": 1.5, "n": 2, "logprobs": 1, "logprobs_mode": "processed"},
    {"temperature": 1, "top_k": 5, "top_p": 0.9, "logit_bias": {7: 2.0}, "logprobs": 0},
    FEW | {"temperature": 2, "min_tokens": 9, "stop_token_ids": [2], "prediction": [0, 4] * 9},
    {"allowed_token_ids": [97, 98, 99], "bad_words": ["ab", "cca"], "temperature": 2},
    {"allowed_token_ids": [97, 98], "stop": ["bab"], "min_tokens": 6, "temperature": 2},
    {"min_p": 0.1, "draft_len": 1, "max_tokens": 3},
    {"draft_len": 0, "max_tokens": 19},
]


def favour_evens(tokens, logits):
    logits[tokens[-1] % 2 :: 2] += 1


favour_evens.stateless = True
WITH_PYTHON = [
    FEW | PENALTIES | {"temperature": 1, "logits_processor": favour_evens, "logprobs": 1},
    {"allowed_token_ids": [97, 98], "bad_words": ["aaa", "b" * 20], "temperature": 2},
    WITHOUT_PYTHON[2],
]
DRAFTS = {
    "plain": {"draft": None},
    "copies": {"draft": "ngram", "draft_len": 3},
    "chains": {"draft_len": 3},
    "trees": {"draft_len": 3, "max_total_draft_tokens": 9},
    "auto": {"random_seed": 0},
    "likeliest": {"draft_len": 2, "enable_mixed_sampler": False},
    "short of room": {"draft_len": 4, "max_num_tokens": 9, "kv_cache_tokens": 160},
}


def generate_all(llm, *more):
    """Runs the requests that need no Python, and then the others with any `more`."""
    results = []
    for options in (WITHOUT_PYTHON, [*more, *WITH_PYTHON]):
        params = [
            SamplingParams(**{"max_tokens": 22, "seed": i} | o) for i, o in enumerate(options)
        ]
        results += llm.generate(["one two " * (1 + i % 5) for i in range(len(params))], params)
    assert is_idle(llm)
    return results
