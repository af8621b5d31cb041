import pytest
import torch

from specstep.ops.cpu import CpuBackend
from specstep.ops.native import available_paths
from specstep.ops.reference import ReferenceBackend
from support.repacking import assert_any_pieces_can_change


@pytest.mark.parametrize("path", available_paths())
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_any_pieces_of_a_layer_can_change_in_place(path, quantization):
    backend = ReferenceBackend() if path == "reference" else CpuBackend(path)
    assert_any_pieces_can_change(backend, torch.bfloat16, quantization, gated=True)
    assert_any_pieces_can_change(backend, torch.float32, quantization, gated=False)
