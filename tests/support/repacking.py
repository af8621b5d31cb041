"""Checks that a backend's layers can be packed again in place."""

from itertools import product

import torch

from specstep.ops.repacking import Recipe, Repacker


def assert_any_pieces_can_change(backend, dtype, quantization, gated):
    """Sizes are odd, so that two parts share a strip of columns and a row ends within a group."""
    shapes = ((21, 75), (21, 75), (21,), (21,))
    recipe, repacker = Recipe(shapes, dtype, gated, quantization), Repacker()
    pieces = [torch.randn(shape) for shape in shapes]
    weight = recipe.pack(backend, pieces)
    addresses = [tensor.data_ptr() for tensor in backend.memory_of(weight)]
    for changes in product((False, True), repeat=len(shapes)):
        given = [torch.randn(s) if new else None for s, new in zip(shapes, changes, strict=True)]
        pieces = [old if new is None else new for old, new in zip(pieces, given, strict=True)]
        repacker.write(backend, weight, recipe, given)
        fresh = recipe.pack(backend, pieces)
        assert all(map(torch.equal, backend.memory_of(weight), backend.memory_of(fresh)))
    x = torch.randn(1, 75).to(backend.device)
    assert torch.equal(backend.linear(x, weight), backend.linear(x, fresh))
    assert [tensor.data_ptr() for tensor in backend.memory_of(weight)] == addresses
