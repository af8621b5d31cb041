"""`SamplingKernels` in Triton, and the check that comes before their first use."""

import math

import torch

from specstep.ops.gpu.first_use import is_interpreted
from specstep.ops.sampling.gpu import drawing, scoring, verifying
from specstep.ops.sampling.gpu.records import TILE
from specstep.ops.sampling.interface import (
    Drafts,
    Entry,
    Filters,
    Flag,
    Rule,
    SamplingKernels,
    Table,
)
from specstep.ops.sampling.reference import ReferenceKernels

_TRIAL_CASES = (
    (Rule.BLOCK, Filters(scale=1.25, top_p=0.9, top_k=40)),
    (Rule.REJECTION, Filters(top_p=0.8)),
    (Rule.COUPLED, Filters(log_min_p=math.log(0.01))),
    (Rule.GREEDY, Filters()),
)


class TritonKernels:
    """`SamplingKernels` for NVIDIA GPUs, or for Triton's interpreter."""

    name = "triton"
    draw = staticmethod(drawing.draw)
    verify = staticmethod(verifying.verify)
    probs = staticmethod(scoring.probs)
    logprobs = staticmethod(scoring.logprobs)


def run_trial(kernels: SamplingKernels, device: torch.device) -> dict[str, object]:
    """Runs every call on a fixed small batch, without touching the user's generator."""
    # The interpreter takes seconds for each entry, and has no compiler that could go wrong.
    cases, k = (_TRIAL_CASES[:1], 1) if is_interpreted() else (_TRIAL_CASES, 2)
    shape = (2, len(cases), k + 1, TILE.value + 77)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").float()
    logits = (3 * noise[0]).flatten(0, 1).to(device)
    draft_logits = (3 * noise[0] + noise[1] / 2)[:, :k].to(device, torch.bfloat16)
    entries = [
        Entry(
            filters,
            first_row=i * (k + 1),
            rule=rule,
            flags=Flag.SEEDED * (i % 2),
            seed=2**63 + i,
            stream=i,
            context=3**40 + i,
            num_drafts=k,
            first_draft=i * k,
            draft_stride=rows.stride(0),
            draft_address=rows.data_ptr(),
        )
        for i, ((rule, filters), rows) in enumerate(zip(cases, draft_logits, strict=True))
    ]
    table, key = Table.pack(entries, device), torch.tensor([-(3**39)], device=device)
    tokens = draft_logits.argmax(dim=-1).flatten()
    drafts = Drafts(tokens, k, draft_logits.unbind(), draft_logits.dtype)
    greedy = Table.pack([entry._replace(rule=Rule.GREEDY) for entry in entries], device)
    return {
        "draw": kernels.draw(logits, table, key, tokens.view(-1, k)),
        "verify": kernels.verify(logits, table, key, drafts),
        "verify greedily": kernels.verify(logits, greedy, key, drafts),
        "probs": kernels.probs(logits, table),
        "logprobs": kernels.logprobs(logits, table, tokens[::k].contiguous(), 3),
    }


def build_and_check(device: torch.device) -> SamplingKernels:
    """Returns the kernels, having compiled them all and compared them with the reference.

    Raises:
        AssertionError: They differ by more than rounding.
    """
    kernels = TritonKernels()
    actual, expected = (
        run_trial(kernels, device),
        run_trial(ReferenceKernels(), torch.device("cpu")),
    )
    torch.testing.assert_close(actual, expected, check_device=False)
    return kernels
