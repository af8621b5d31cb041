from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("triton")

from specstep.ops.backend import Experts, RmsNorm
from specstep.ops.experts import mix_experts, route
from specstep.ops.gpu import backend as triton_backend
from specstep.ops.gpu import experts, linear, operands, routing, weights
from specstep.ops.gpu.backend import TritonBackend
from specstep.ops.gpu.trials import assert_rows_close
from specstep.ops.reference import ReferenceBackend
from support.checkpoints import tiny_checkpoint
from support.families import cache_free_logits
from support.formats import random_stored
from support.native import fresh_logits, native_engine
from support.quantised import gptq, quantise
from support.triton_device import DEVICE, ON_GPU, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error::RuntimeWarning")]

HIDDEN, INNER = 72, 64


def make_layer(backend, kinds, normalizes=True, inner=slice(None), outputs=slice(None)):
    """Has an expert for each of `kinds`: a float type, or a stored format's name."""

    def matrix(kind, shape, seed):
        if isinstance(kind, str):
            return random_stored(kind, *shape, seed)
        return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 8).to(kind)

    gate_up, down = [], []
    for seed, kind in enumerate(kinds):
        both = matrix(kind, (2 * INNER, HIDDEN), seed)
        gate_up.append(backend.pack([both[:INNER][inner], both[INNER:][inner]], gated=True))
        down.append(backend.pack([matrix(kind, (HIDDEN, INNER), seed)[outputs]]))
    router = backend.pack([matrix(torch.float32, (len(kinds), HIDDEN), 99)])
    return Experts(router, gate_up, down, 2, normalizes)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


@pytest.mark.parametrize(
    ("kinds", "normalizes"),
    [
        ([torch.bfloat16] * 3, False),
        (["int4-64-zeros-order", "fp8-row", torch.bfloat16, "int4-64-zeros-order"], True),
    ],
    ids=["plain", "three forms"],
)
def test_experts_equal_the_reference(kinds, normalizes):
    x, norm = randn(700 if ON_GPU else 6, HIDDEN), RmsNorm(1 + randn(HIDDEN) / 4, 1e-5)
    backend, reference = TritonBackend(DEVICE), ReferenceBackend(DEVICE)

    actual, expected = (
        each.experts(x, make_layer(each, kinds, normalizes), norm=norm, residual=x / 8)
        for each in (backend, reference)
    )

    assert_rows_close(actual, expected, torch.bfloat16)
    assert backend.name == "triton"


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_rank():
    # The first batch gives some expert more than one tile of pairs.
    backend, kinds, x = (
        TritonBackend(DEVICE),
        [torch.bfloat16] * 3,
        randn(900 if ON_GPU else 50, HIDDEN),
    )
    layer, joined = make_layer(backend, kinds), []
    whole = backend.experts(x, layer)
    few = torch.cat((x[-2:], torch.full_like(x[:1], torch.nan)))

    def keep(inner):
        joined.append(inner)
        return inner

    def join(inner):
        return torch.cat((joined[0][:, :16], inner), dim=1)

    assert torch.equal(backend.experts(few, layer, join=keep)[:2], whole[-2:])
    share = make_layer(backend, kinds, inner=slice(16, None), outputs=slice(5, 53))
    assert torch.equal(backend.experts(few, share, join=join)[:2], whole[-2:, 5:53])
    assert backend.experts(x[:0], layer).shape == (0, HIDDEN)


def test_a_rank_without_columns_still_joins():
    backend, widths = TritonBackend(DEVICE), []
    layer = make_layer(backend, ["fp8-row"] * 2, inner=slice(0), outputs=slice(0))

    def join(inner):
        widths.append(inner.shape)
        return randn(len(inner), INNER)

    assert backend.experts(randn(1, HIDDEN), layer, join=join).shape == (1, 0)
    assert widths == [(2, 0)]


@pytest.mark.parametrize("normalizes", [False, True])
def test_routes_break_ties_by_number_and_give_bad_rows_real_experts(normalizes):
    rows = [[0, 1, 2, 1, 1], [-torch.inf, 3, -torch.inf, -torch.inf, 0], [torch.nan] * 5]
    scores = torch.tensor(rows, device=DEVICE)

    routes = routing.route(scores, 3, normalizes)

    assert routes.chosen.tolist() == [[2, 1, 3], [1, 4, 0], [0, 1, 2]]
    torch.testing.assert_close(routes.shares[:2], route(scores[:2], 3, normalizes)[1])
    lists = [own[:count].tolist() for own, count in zip(routes.lists, routes.counts, strict=True)]
    assert lists == [[5, 6], [1, 3, 7], [0, 8], [2], [4]]


@pytest.mark.parametrize("kind", [torch.bfloat16, "int4-64-zeros-order"])
def test_experts_take_seven_launches_and_read_nothing_on_the_host(monkeypatch, kind):
    def pack(parts, gated=False):  # A meta tensor has no values, so reading one raises.
        dtype = torch.bfloat16
        parts = [
            part.to("meta", dtype) if torch.is_tensor(part) else part.to("meta") for part in parts
        ]
        return weights.pack(parts, None, gated)

    launched, x = [], torch.empty(5, HIDDEN, device="meta")
    for module in (experts, linear, operands, routing):
        monkeypatch.setattr(module, "launch", lambda kernel, *_, **__: launched.append(kernel))
    for module in (experts, linear):
        monkeypatch.setattr(module, "architecture", lambda device: 90)

    out = experts.experts(x, make_layer(SimpleNamespace(pack=pack), [kind] * 3), None, x, None)

    assert out.shape == x.shape and len(launched) == 7


def test_a_gptq_mixture_gives_transformers_logits(tmp_path):
    def pack(weight):
        torch.manual_seed(0)  # Matrices with the same inputs get the same order, as in GPTQ.
        return gptq(weight, shuffled=True)

    # With every expert chosen, rounding cannot tip the router.
    shape = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 2}
    model = tiny_checkpoint(tmp_path / "model", "qwen3_moe", **shape)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    stored, twin = quantise(model, tmp_path, pack, settings)
    engine = native_engine(stored, device=DEVICE, kv_cache_tokens=64)
    original = AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager")

    found = fresh_logits(engine, [3, 9])

    assert_rows_close(found, cache_free_logits(original, [3, 9]), torch.bfloat16)
    assert engine.decoder.backend.name == "triton"


def test_experts_follow_weights_that_have_moved():
    backend, x = TritonBackend(DEVICE), randn(2, HIDDEN)
    layer = make_layer(backend, [torch.bfloat16] * 2)
    before, old = backend.experts(x, layer), layer.down[0].matrix.detach()

    layer.down[0].matrix.set_(old.clone())
    old.zero_()

    assert torch.equal(backend.experts(x, layer), before)


def test_broken_routing_warns_and_gives_way_to_a_product_for_each_expert(monkeypatch):
    backend, x = TritonBackend(DEVICE), randn(1, HIDDEN)
    layer = replace(make_layer(backend, [torch.bfloat16] * 2), top_k=1)
    monkeypatch.setattr(experts, "experts", lambda x, *_: x)
    monkeypatch.setattr(triton_backend, "_verdicts", {})

    with pytest.warns(RuntimeWarning, match="experts failed the first-use check"):
        found = backend.experts(x, layer)

    assert torch.equal(found, mix_experts(backend, x, layer, None, None, None))
    assert backend.name == "triton and reference"
