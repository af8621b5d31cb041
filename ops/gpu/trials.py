"""The small inputs on which each kind of model kernel is compared with the reference."""

from dataclasses import replace

import torch
from torch import Tensor

from specstep.ops.backend import AttentionSpec, Branches, Experts, KvPages, RaggedBatch, RmsNorm
from specstep.ops.formats import Float8, GroupedInts, Matrix, pack_nibbles
from specstep.ops.gpu import attention, decoding, experts, linear, weights
from specstep.ops.gpu.operands import operand, rounded_copy
from specstep.ops.gpu.weights import Form
from specstep.ops.reference import ReferenceBackend

# Few rows and many take different tiles, and different ways through attention.
_TRIAL_ROWS = (3, attention.MAX_SPLIT_ROWS + 2)
# The error allowed in a row, as a share of its length: a few roundings to the operands' type.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_rows_close(actual: Tensor, expected: Tensor, operand_dtype: torch.dtype) -> None:
    """Raises unless each row is within rounding of the reference's. NaN never is."""
    expected = expected.cpu()
    error = ((actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()
    if not error <= _TOLERANCES[operand_dtype]:
        raise AssertionError(f"a row differs from the reference by {error:.2g} of its length")


def _assert_close_with_copy(actual: Tensor, expected: Tensor, operand_dtype: torch.dtype) -> None:
    assert_rows_close(actual, expected, operand_dtype)
    copy = rounded_copy(actual)
    # Ranks round what they have gathered, and must get the bits of one rank's copy.
    if copy is not None and not torch.equal(copy, operand(actual.clone(), copy.dtype)):
        raise AssertionError("a result's 16-bit copy is rounded otherwise than an operand")


def noise(*shape: int) -> Tensor:
    """Makes trial data on the CPU, without touching the user's generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def matrix_of(form: Form, outputs: int, inputs: int) -> Matrix:
    """Makes a random matrix on the CPU, whose products have about their inputs' size."""
    values, size = noise(outputs, inputs), inputs**-0.5
    if not form.bits:
        return (values * size).to(form.dtype)
    group_size = min(form.group_size, inputs)
    by_group = noise(2, outputs, -(-inputs // group_size))
    scales = (1 + by_group[0] / 4) * size
    if form.is_float8:
        return Float8(group_size, values.to(torch.float8_e4m3fn), scales, dtype=form.dtype)
    top = 2**form.bits - 1
    levels, zeros = (((v / 4 + 0.5) * top).clamp(0, top).byte() for v in (values, by_group[1] / 2))
    return GroupedInts(
        4 if form.bits == 4 else 8,
        inputs,
        group_size,
        pack_nibbles(levels) if form.bits == 4 else levels,
        (scales * 4 / top).to(form.scales_dtype),
        zeros if form.has_zeros else None,
        noise(inputs).argsort().int() if form.has_order else None,
        dtype=form.dtype,
    )


def try_linear(device: torch.device, form: Form, gated: bool, biased: bool) -> bool:
    """Raises unless a layer, and its rows as an embedding, agree with the reference."""
    reference, inputs = ReferenceBackend(), 288
    matrix, bias = matrix_of(form, 128, inputs), noise(128) if biased else None
    parts = [matrix[:64], matrix[64:]]
    weight = weights.pack([part.to(device) for part in parts], bias, gated)
    plain, gain = reference.pack(parts, bias=bias, gated=gated), noise(inputs)
    for rows in _TRIAL_ROWS:
        x, residual = noise(rows, inputs), noise(rows, weight.outputs) / 8
        norm = RmsNorm(gain.to(device), 1e-5)
        actual = linear.linear(x.to(device), weight, norm, residual.to(device))
        expected = reference.linear(x, plain, norm=RmsNorm(gain, 1e-5), residual=residual)
        _assert_close_with_copy(actual, expected, form.dtype)
    if not gated:
        ids = torch.tensor([127, 2])
        rows_found = decoding.embed(weight, ids.to(device))
        assert_rows_close(rows_found, reference.embed(plain, ids), torch.float32)
    return True


def try_experts(device: torch.device, form: Form) -> bool:
    """Raises unless a mixture of experts of one form agrees with the reference."""
    count, size, reference = 3, 160, ReferenceBackend()
    # The router only copies inputs that are far apart, so rounding cannot change a choice.
    router = torch.eye(count, size).to(form.dtype)
    matrix = matrix_of(form, 3 * count * size, size)
    parts = [matrix[first : first + size] for first in range(0, len(matrix), size)]
    gates_and_ups = [parts[index::count][:2] for index in range(count)]
    ours, theirs = (
        Experts(
            pack([router], False),
            [pack(pair, True) for pair in gates_and_ups],
            [pack([down], False) for down in parts[-count:]],
            top_k=2,
            normalizes=True,
        )
        for pack in (
            lambda parts, gated: weights.pack([part.to(device) for part in parts], None, gated),
            lambda parts, gated: reference.pack(parts, gated=gated),
        )
    )
    for rows in _TRIAL_ROWS:
        x = noise(rows, size)
        x[:, :count] = x[:, :count].argsort(1)
        actual = experts.experts(x.to(device), ours, None, None, None)
        assert_rows_close(actual, reference.experts(x, theirs), form.dtype)
    return True


def _as_one_branch(batch: RaggedBatch) -> RaggedBatch:
    """Makes side rows of all but the first row of a batch with one sequence."""
    rows = len(batch.positions)
    forks = batch.positions[1].repeat(rows)
    paths = torch.arange(1, rows, dtype=torch.int32, device=forks.device).repeat(rows, 1)
    return replace(batch, branches=Branches(forks, paths))


def try_attention(cache: KvPages, spec: AttentionSpec, has_side_rows: bool) -> bool:
    """Raises unless attention like this agrees with the reference, and side rows with a chain."""
    device, dtype, past = cache.keys.device, cache.keys.dtype, 70
    angles = noise(past + max(_TRIAL_ROWS), spec.head_dim // 2)
    rotary = torch.cat((angles.cos(), angles.sin()), dim=1).to(device)
    # A model's own gains may be large enough to turn rounding into a different softmax.
    norm = RmsNorm((1 + noise(spec.head_dim) / 8).to(device), 1e-5)
    norms = (spec.q_norm and norm, spec.k_norm and norm)
    spec = AttentionSpec((0, 0), spec.head_dim, spec.head_dim**-0.5, rotary, None, *norms)
    num_pages = len(angles) // cache.page_size + 1
    keys, values = noise(2, num_pages, 1, cache.page_size * spec.head_dim).to(device, dtype)
    for rows in _TRIAL_ROWS:
        layout = (range(past, past + rows), (0, rows), [range(num_pages)[::-1]])
        positions, starts, table = (torch.tensor(part, device=device).int() for part in layout)
        batch = RaggedBatch(positions, starts, table, rows)
        qkv = noise(rows, 4 * spec.head_dim).to(device)
        actual, expected = (
            attend(qkv, KvPages(keys.clone(), values.clone(), cache.page_size), batch, spec)
            for attend in (attention.attention, ReferenceBackend(device).attention)
        )
        _assert_close_with_copy(actual, expected, dtype)
        if has_side_rows:
            pages = KvPages(keys.clone(), values.clone(), cache.page_size)
            if not torch.equal(
                attention.attention(qkv, pages, _as_one_branch(batch), spec), actual
            ):
                raise AssertionError("side rows lack the bits of a chain")
    return True
