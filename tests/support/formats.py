"""Random matrices in each stored format, with every bit of their levels and scales in use."""

import torch

from specstep.ops.formats import GGUF_BLOCKS, Float8, GgufBlocks, GroupedInts, Stored

# Bits, group size (None for a row), and whether there are zeros and an order.
_GROUPED = {
    "int4-32": (4, 32, False, False),
    "int4-128-zeros": (4, 128, True, False),
    "int4-64-zeros-order": (4, 64, True, True),
    "int4-row": (4, None, False, False),
    "int8-128-zeros": (8, 128, True, False),
    "int8-row": (8, None, False, False),
}
_FLOAT8 = {"fp8-128": 128, "fp8-row": None}
# Where a block's float16 factors lie, and a size for each that gives weights near 0.1.
_FACTORS = {
    "Q8_0": {0: 1e-3},
    "Q4_0": {0: 2e-2},
    "Q5_0": {0: 1e-2},
    "Q5_1": {0: 1e-2, 2: -0.15},
    "Q4_K": {0: 4e-4, 2: 3e-3},
    "Q5_K": {0: 2e-4, 2: 3e-3},
    "Q6_K": {208: 1e-4},
}
KINDS = (*GGUF_BLOCKS, *_GROUPED, *_FLOAT8)


def random_stored(kind: str, outputs: int, inputs: int, seed: int = 0) -> Stored:
    """Draws a matrix of one of `KINDS`. GGUF's need whole blocks of inputs."""
    generator = torch.Generator().manual_seed(seed)

    def integers(limit, *shape):
        return torch.randint(limit, shape, generator=generator, dtype=torch.uint8)

    def near(size, *shape):
        return size * (0.5 + torch.rand(shape, generator=generator))

    if kind in GGUF_BLOCKS:
        weights, size = GGUF_BLOCKS[kind]
        blocks = integers(256, outputs, inputs // weights, size)
        for start, factor in _FACTORS[kind].items():
            blocks[..., start : start + 2] = (
                near(factor, *blocks.shape[:2], 1).half().view(torch.uint8)
            )
        return GgufBlocks(kind, blocks.flatten(1))
    if kind in _FLOAT8:
        group = _FLOAT8[kind] or inputs
        values = (torch.randn(outputs, inputs, generator=generator) * 100).clamp(-448, 448)
        scales = near(1e-3, outputs, -(-inputs // group))
        return Float8(group, values.to(torch.float8_e4m3fn), scales)
    bits, group, has_zeros, has_order = _GROUPED[kind]
    shape = (outputs, -(-inputs // (group or inputs)))
    return GroupedInts(
        bits,
        inputs,
        group or inputs,
        integers(256, outputs, -(-inputs * bits // 8)),
        near(0.3 / 2**bits, *shape).half(),
        integers(2**bits, *shape) if has_zeros else None,
        torch.randperm(inputs, generator=generator).int() if has_order else None,
    )
