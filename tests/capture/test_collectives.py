"""What a captured step on two ranks sends."""

from collections import Counter

from specstep import DraftBudget, LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from support.engines import make_sampler
from support.graphs import capturing
from support.native import native_engine, on_thread_ranks


def test_the_host_sends_only_the_plan_and_one_comparison(pair):
    def work(ranks):
        sampler, calls = TorchSampler(make_sampler().args, ranks), Counter()
        target = native_engine(pair.target, communicator=ranks)
        drafter = ModelDrafter(native_engine(pair.draft), sampler, 4)
        executor = PyExecutor(
            target, sampler, drafter, budget=DraftBudget(target, drafter, sampler)
        )
        executor.add_request(LlmRequest(0, [1, 2], SamplingParams(draft_len=4)))
        for _ in range(4):
            executor.step()

        def count(name):
            send = getattr(ranks, name)
            setattr(ranks, name, lambda *args: calls.update([name]) or send(*args))

        for name in ("broadcast", "all_gather", "gather_columns"):
            count(name)
        executor.step()
        return calls, target.num_layers

    with capturing():
        calls, layers = on_thread_ranks(2, work)[0]

    # The pass's gathers, one for each draft, and one for the verdict.
    assert calls["gather_columns"] == 4 * layers + 2 + 4 + 1
    # These ranks make both other calls through `all_gather`.
    assert calls["broadcast"] == 1 and calls["all_gather"] == calls["gather_columns"] + 2
