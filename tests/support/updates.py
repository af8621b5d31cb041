"""New weights for a checkpoint, and what a model computes, for comparing an update with a load."""

import json
import shutil

import torch
from safetensors.torch import load_file

from specstep import SamplingParams
from support.heads import write_head

# Long enough to fill pages, so that a stale prefix would be found.
PROMPT = list(range(5, 45))


def stored(folder):
    pickled = folder / "pytorch_model.bin"
    return torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")


def trained(tensors, seed=1):
    """Returns the tensors, each moved by about a fifth of its size."""
    generator, moved = torch.Generator().manual_seed(seed), {}
    for name, tensor in sorted(tensors.items()):
        noise = 0.2 * torch.randn(tensor.shape, generator=generator)
        is_weight = tensor.is_floating_point()
        moved[name] = (
            (tensor + noise * tensor.float().abs().mean()).to(tensor) if is_weight else tensor
        )
    return moved


def saved_with(folder, path, tensors):
    """Copies a checkpoint with some of its tensors replaced, and returns the copy."""
    shutil.copytree(folder, path, ignore=shutil.ignore_patterns("*.bin"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    return write_head(path, config, stored(folder) | tensors)


def logits(llm, max_tokens=3):
    """Returns the target's logits for a few tokens, as lists, which compare bit by bit."""
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, return_generation_logits=True)
    return llm.generate(PROMPT, params)[0].outputs[0].generation_logits.tolist()


def draft_logits(llm):
    """Returns the logits of a request's first drafts."""
    stream = llm.stream(PROMPT, SamplingParams(temperature=1, seed=0, ignore_eos=True))
    next(stream), next(stream)
    [request] = llm.engine.executor.scheduler.running.values()
    rows = request.py_draft_logits.tolist()
    stream.close()
    return rows
