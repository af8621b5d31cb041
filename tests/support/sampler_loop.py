"""A step loop over table models, and a plain-Python definition of the options to check it by."""

import math
from collections import Counter

import torch

from specstep import LlmRequest, SamplingParams, ScheduledRequests
from specstep.sampler import TorchSampler


class Letters:
    """A tokenizer whose token 0 is "a", token 1 is "b", and so on."""

    def encode(self, text, add_special_tokens=False):
        return [ord(letter) - ord("a") for letter in text.strip()]

    def decode(self, token_ids, skip_special_tokens=False):
        return "".join(chr(ord("a") + token) for token in token_ids)


def make_sampler(verification=None, **args):
    return TorchSampler(TorchSampler.Args(max_seq_len=4096, verification=verification, **args))


def make_request(prompt=(0,), eos=(), **options):
    tokenizer = Letters() if options.keys() & {"stop", "bad_words"} else None
    return LlmRequest(0, prompt, SamplingParams(**options), eos_token_ids=eos, tokenizer=tokenizer)


def copies(count, *, seeded=False, **options):
    """Requests with the same options, and with a seed each if `seeded`."""
    if seeded:
        return [make_request(seed=seed, **options) for seed in range(count)]
    params = SamplingParams(**options)
    return [LlmRequest(index, [0], params) for index in range(count)]


def constant(probs, device="cpu"):
    """A table model that gives the same distribution after every token."""
    return torch.tensor(probs, device=device).log().expand(len(probs), -1)


def verify(sampler, requests, logits):
    scheduled = ScheduledRequests(generation_requests=list(requests))
    sampler.update_requests(sampler.sample_async(scheduled, {"logits": logits}))


def step(sampler, requests, target, draft=None, k=0, drawn=True):
    """Runs one round. A table model's row `t` holds the logits that follow token `t`."""
    tokens = torch.tensor([request.tokens[-1:] for request in requests], device=target.device)
    for _ in range(k):
        new = sampler.sample_drafts(requests, draft[tokens[:, -1]], tokens[:, 1:], drawn=drawn)
        tokens = torch.cat((tokens, new.tokens[:, None]), dim=1)
    draft_logits = draft[tokens[:, :-1]].unbind() if k and drawn else [None] * len(requests)
    drafts = tokens[:, 1:].tolist() if tokens.is_cpu else tokens[:, 1:]
    for request, own_drafts, own_logits in zip(requests, drafts, draft_logits, strict=True):
        request.py_draft_tokens, request.py_draft_logits = own_drafts, own_logits
    verify(sampler, requests, target[tokens.flatten()])


def generate(sampler, requests, target, draft=None, k=0, drawn=True):
    """Runs the requests to their ends, and returns their outputs."""
    while running := [request for request in requests if not request.is_finished]:
        step(sampler, running, target, draft, k, drawn)
    return [request.output_token_ids for request in requests]


def frequencies(tokens, vocab):
    return (torch.as_tensor(tokens).bincount(minlength=vocab) / len(tokens)).tolist()


def edited_logits(logits, request, output):
    """One row after the options that come before the temperature."""
    params, history, counts = (
        request.sampling_params,
        request.prompt_token_ids + output,
        Counter(output),
    )
    banned = {
        word[-1]
        for word in request.bad_word_ids
        if len(word) == 1 or tuple(history[1 - len(word) :]) == word[:-1]
    }
    if len(output) < params.min_tokens:
        banned |= request.end_token_ids
    row = []
    for token, logit in enumerate(logits):
        if token in banned or token not in (params.allowed_token_ids or [token]):
            logit = -math.inf
        logit += (params.logit_bias or {}).get(token, 0)
        if token in history:
            logit *= params.repetition_penalty ** (-1 if logit > 0 else 1)
        logit -= params.frequency_penalty * counts[token]
        row.append(logit - params.presence_penalty * (token in counts))
    return row


def expected_probs(logits, request, output):
    """The distribution of the token after `output`, by the documented order of the options."""
    params, row = request.sampling_params, edited_logits(logits, request, output)
    order = sorted(range(len(row)), key=lambda token: -row[token])
    weights = [math.exp((logit - max(row)) / (params.temperature or 1)) for logit in row]
    order = [token for token in order if weights[token] >= (params.min_p or 0)]
    order = order[: 1 if params.is_greedy else params.top_k]
    goal, kept = (params.top_p or 1) * sum(weights[token] for token in order), {}
    for token in order:
        if sum(kept.values()) < goal:
            kept[token] = weights[token]
    return [kept.get(token, 0) / sum(kept.values()) for token in range(len(row))]
