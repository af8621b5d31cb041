import pytest
import torch

from specstep.ops.sampling.reference import ReferenceKernels
from specstep.sampler import functional, rejection_sampler, torch_sampler


@pytest.fixture
def reference_kernels(monkeypatch):
    for module in (functional, rejection_sampler, torch_sampler):
        monkeypatch.setattr(module, "select_sampling_kernels", lambda device: ReferenceKernels())


@pytest.fixture(
    params=[
        "cpu-reference",
        "cpu-fused",
        pytest.param("cuda-reference", marks=pytest.mark.gpu),
        pytest.param("cuda-fused", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Each device, once on the reference and once on the kernels that it selects."""
    name, kernels = request.param.split("-")
    if kernels == "reference":
        request.getfixturevalue("reference_kernels")
    return torch.device(name)
