"""What a graph would record wrongly is refused, and all ranks then do without graphs."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from specstep.executor.device_step import DeviceStep
from specstep.models.capture_guard import CaptureError, guarded
from support.engines import make_sampler, run
from support.graphs import CpuRecorder, capturing
from support.native import native_engine, on_thread_ranks


def rebind(held):
    held.lengths = held.lengths + 1


FAULTS = {
    "a host read": [
        lambda held: int(held.lengths.sum()),
        lambda held: held.lengths.tolist(),
        lambda held: held.lengths.numpy(),
        lambda held: held.lengths.add_(0) if held.lengths.any() else None,
        lambda held: torch.equal(held.lengths, held.lengths),
    ],
    "a data-dependent shape": [
        lambda held: held.lengths[held.lengths > 0],
        lambda held: held.lengths.nonzero(),
        lambda held: held.lengths.repeat_interleave(held.lengths),
    ],
    "a new address": [
        rebind,
        lambda held: held.lengths + torch.tensor([0]),
        lambda held: torch.frombuffer(bytearray(8), dtype=torch.int64).data_ptr(),
    ],
}


@pytest.mark.parametrize(
    ("name", "fault"), [(name, fault) for name, faults in FAULTS.items() for fault in faults]
)
def test_each_kind_of_fault_is_named(name, fault):
    held = SimpleNamespace(lengths=torch.arange(4))
    with pytest.raises(CaptureError, match=name):
        guarded(lambda: fault(held))()


def requests():
    params = SamplingParams(temperature=1, seed=1, max_tokens=12)
    return [LlmRequest(index, [1, 2, 3 + index], params) for index in range(2)]


def executor_of(pair, ranks=None):
    options = {"communicator": ranks} if ranks else {}
    sampler = TorchSampler(make_sampler().args, ranks)
    drafter = ModelDrafter(native_engine(pair.draft), sampler, 3)
    return PyExecutor(native_engine(pair.target, **options), sampler, drafter)


@pytest.mark.parametrize(
    ("name", "stage"), list(zip(FAULTS, ["draft", "run", "verify"], strict=True))
)
def test_a_fault_planted_in_a_step_stops_its_capture(pair, monkeypatch, name, stage):
    expected, sound = run(executor_of(pair), requests()), getattr(DeviceStep, stage)

    def faulty(step, *args):
        FAULTS[name][0](
            SimpleNamespace(lengths=step.state["length"]) if stage != "verify" else held
        )
        sound(step, *args)

    held = SimpleNamespace(lengths=torch.arange(4))
    monkeypatch.setattr(DeviceStep, stage, faulty)
    warns = pytest.warns(RuntimeWarning, match=f"CUDA graph.*{name}")
    with capturing(lambda: CpuRecorder(is_strict=True)), warns as caught:
        executor = executor_of(pair)
        assert run(executor, requests()) == expected
    assert len(caught) == 1 and executor.graphs.captures.has_failed


class Refusing(CpuRecorder):
    def record(self, run):
        raise RuntimeError("operation not permitted")


class Straying(CpuRecorder):
    """Its replays of the target's graph leave a length one too high."""

    def record(self, run):
        replay, (step, stages) = super().record(run), run.__wrapped__.args
        return lambda: (replay(), step.state["length"].add_(int("verify" in stages)))


@pytest.mark.parametrize("bad", [Refusing, Straying])
def test_all_ranks_fall_back_when_one_of_them_must(pair, bad):
    def work(ranks):
        executor = executor_of(pair, ranks)
        if ranks.rank == 1:
            executor.graphs.captures.recorder = bad()
        return run(executor, requests()), executor.graphs.captures.has_failed

    with capturing(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = on_thread_ranks(3, work)

    assert results == [(run(executor_of(pair), requests()), True)] * 3
    assert ["cannot use a CUDA graph" in str(each.message) for each in caught] == [True] * 3
