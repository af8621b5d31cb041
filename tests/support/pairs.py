"""A tiny target with its drafts, and ways to compare and inspect what an `LLM` does."""

from types import SimpleNamespace

import torch

from support.checkpoints import perturbed_checkpoint, tiny_checkpoint


def write_pair(folder, dtype=torch.float32):
    """Writes a target, a draft that is often right, and one of another shape that rarely is."""
    target = tiny_checkpoint(folder / "target", dtype=dtype)
    shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3}
    return SimpleNamespace(
        target=target,
        draft=perturbed_checkpoint(target, folder / "draft", 0.05),
        stranger=tiny_checkpoint(folder / "stranger", seed=5, num_key_value_heads=1, **shape),
    )


def visible(results):
    """All that speculation must leave unchanged."""
    return [
        (out.token_ids, out.text, out.logprobs, out.finish_reason, result.prompt_logprobs)
        for result in results
        for out in result.outputs
    ]


def engines(llm):
    """The target's engine, and the draft's if there is one."""
    return llm.engine.executor.engines


def is_idle(llm):
    """Whether no request holds a place in the queues or a page of either cache."""
    has_pages = any(engine.cache_usage or engine.cache.sequences for engine in engines(llm))
    return not (has_pages or llm.engine.executor.has_requests)
