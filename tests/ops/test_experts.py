"""`Backend.experts`, against transformers' own block."""

from dataclasses import replace

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from specstep.ops.backend import Experts, RaggedBatch, RmsNorm
from specstep.ops.cpu import CpuBackend
from specstep.ops.experts import mix_experts
from specstep.ops.reference import ReferenceBackend, rms_norm
from support.cpu_paths import NATIVE_PATHS, X86_PATHS, threads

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


@pytest.mark.parametrize("path", NATIVE_PATHS)
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_rows_bits_depend_on_no_other_row_and_on_no_thread_or_replay(path, quantization):
    backend, norm = CpuBackend(path), RmsNorm(torch.randn(HIDDEN), 1e-5)
    layer, x = packed(backend, random_block(), quantization=quantization), torch.randn(37, HIDDEN)

    def twice(x, *_):
        return backend.experts(backend.experts(x, layer), layer, norm=norm, residual=x)

    expected = torch.cat([twice(row) for row in x.split(1)])
    defined = mix_experts(backend, x, layer, norm, x, None)
    torch.testing.assert_close(backend.experts(x, layer, norm=norm, residual=x), defined)
    none = torch.zeros(len(x), dtype=torch.int32)
    batch, x[5], x[6] = RaggedBatch(none, none[:1], none.new_empty((0, 0)), 0), torch.nan, torch.inf
    for count, run in ((1, backend.record(twice, HIDDEN)), (2, twice)):
        with threads(count):
            actual = run(x, batch, none[:0].long())
        assert torch.equal(actual[:5], expected[:5]) and torch.equal(actual[7:], expected[7:])
        assert actual[5].isnan().all()


def test_the_x86_paths_have_the_same_bits():
    block, x = random_block(21, 4, normalizes=False), torch.randn(9, HIDDEN)
    results = [b.experts(x, packed(b, block)) for b in map(CpuBackend, X86_PATHS)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("kind", [ReferenceBackend, CpuBackend])
def test_a_tie_goes_to_the_lower_expert(kind):
    backend, block, x = kind(), random_block(5, 3), torch.eye(1, HIDDEN)
    block.gate.weight[:, 0] = torch.tensor([0.0, 1, 2, 1, 1])
    expected = block.experts(x, torch.tensor([[2, 1, 3]]), torch.tensor([[2.0, 1, 1]]).softmax(1))
    torch.testing.assert_close(backend.experts(x, packed(backend, block)), expected)


def test_experts_that_do_not_fit_together_are_refused():
    backend, x = CpuBackend(), torch.randn(2, HIDDEN)
    layer = packed(backend, random_block())
    for change, cause in (
        ({"top_k": 8}, "cannot choose 8 of 7"),
        ({"down": layer.down[1:]}, "7 gated and 6 plain"),
        ({"down": [layer.router, *layer.down[1:]]}, "one shape"),
        ({"down": [layer.router] * 7}, "the experts' activations must be"),
    ):
        with pytest.raises(ValueError, match=cause):
            backend.experts(x, replace(layer, **change))
