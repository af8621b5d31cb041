"""`Backend.experts`, against transformers' own block."""

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from specstep.ops.backend import Experts, RmsNorm
from specstep.ops.cpu import CpuBackend
from specstep.ops.experts import route
from specstep.ops.reference import ReferenceBackend, rms_norm

HIDDEN, INNER = 72, 40


def random_block(count=7, top_k=3, normalizes=True):
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        num_experts=count,
        num_experts_per_tok=top_k,
        norm_topk_prob=normalizes,
        experts_implementation="eager",
    )
    block = Qwen3MoeSparseMoeBlock(config).requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return block


def packed(backend, block, **options):
    return Experts(
        backend.pack([block.gate.weight]),
        [backend.pack(each.chunk(2), gated=True, **options) for each in block.experts.gate_up_proj],
        [backend.pack([each], **options) for each in block.experts.down_proj],
        block.gate.top_k,
        block.gate.norm_topk_prob,
    )


@pytest.mark.parametrize("kind", [ReferenceBackend, CpuBackend])
@pytest.mark.parametrize(
    ("count", "top_k", "normalizes"), [(7, 3, True), (40, 1, False), (2, 2, False)]
)
def test_experts_equal_transformers(kind, count, top_k, normalizes):
    backend, block = kind(), random_block(count, top_k, normalizes)
    layer, norm = packed(backend, block), RmsNorm(1 + torch.randn(HIDDEN) / 4, 1e-5)
    for rows in (1, 5, 170):
        x = torch.randn(rows, HIDDEN)
        expected = block(rms_norm(x, norm)[None])[0] + x
        torch.testing.assert_close(backend.experts(x, layer, norm=norm, residual=x), expected)
    assert backend.experts(x[:0], layer).shape == (0, HIDDEN)


def test_a_tie_goes_to_the_lower_expert():
    chosen, shares = route(torch.tensor([[0.0, 1, 2, 1, 1]]), 3, normalizes=True)
    assert chosen.tolist() == [[2, 1, 3]] and shares.sum() == pytest.approx(1)
