import pytest
import torch

from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.interface import Drafts, Entry, Filters, Rule, Table
from specstep.sampler.randomness import draw_key
from support.sampler_loop import constant, copies, frequencies, generate, make_sampler
from support.sampling_batches import REFERENCE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:specstep")]

CUDA = torch.device("cuda", 0)
VOCAB = 128_256


class Round:
    """Draws one draft for each request from fixed buffers, and verifies it."""

    def __init__(self, target, draft, filters, rule, size):
        self.target, self.draft = target, draft
        self.generator = torch.Generator(CUDA).manual_seed(1)
        self.kernels = select_sampling_kernels(CUDA)
        entries = [
            Entry(filters, 0, rule, 0, 0, index, 9, 1, index, draft.stride(0), draft.data_ptr())
            for index in range(size)
        ]
        self.table = Table.pack(entries, CUDA)

    def run(self, kernels=None, key=None):
        kernels = kernels or self.kernels
        key = draw_key(self.generator, CUDA) if key is None else key
        earlier = key.new_empty(len(self.table.words), 0)
        tokens = kernels.draw(self.draft, self.table, key, earlier).tokens
        drafts = Drafts(tokens, 1, [self.draft] * len(tokens), self.draft.dtype)
        return key, kernels.verify(self.target, self.table, key, drafts)


def peaked_round(size):
    target = torch.empty(2, VOCAB, device=CUDA).exponential_() * 1.3
    draft = (target[:1] + torch.randn(1, VOCAB, device=CUDA)).bfloat16()
    return Round(target, draft, Filters(top_p=0.9), Rule.BLOCK, size)


def test_a_replay_takes_fresh_noise_and_the_present_logits():
    step = peaked_round(16)
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(step.generator)
    with torch.cuda.graph(graph):
        key, result = step.run()

    outputs = set()
    for replay in range(6):
        if replay >= 3:
            step.target.copy_(step.target.roll(1000, 1))
            step.draft.copy_(step.draft.roll(1000, 1))
        graph.replay()
        assert torch.equal(result, step.run(REFERENCE, key)[1])
        outputs.add(str(result.tolist()))
    assert len(outputs) == 6


def test_no_call_waits_for_the_device():
    step, tokens = peaked_round(2), torch.zeros(2, dtype=torch.int64, device=CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, result = step.run()
        step.kernels.probs(step.target, step.table)
        step.kernels.logprobs(step.target, step.table, tokens, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (result[:, 2] >= 0).all()


@pytest.mark.parametrize("rule", [Rule.COUPLED, Rule.REJECTION, Rule.BLOCK])
def test_tokens_from_distant_tiles_follow_the_target(rule):
    ids = torch.tensor([3, 40_000, 40_001, VOCAB - 1], device=CUDA)
    rows = torch.randn(3, VOCAB, device=CUDA) - 20
    rows[:2, ids] = torch.tensor([0.1, 0.45, 0.36, 0.09], device=CUDA).log()
    rows[2, ids] = torch.tensor([0.6, 0.2, 0.05, 0.15], device=CUDA).log()
    step = Round(rows[:2], rows[2:], Filters(top_p=0.9), rule, 2000)

    tokens = torch.cat([step.run()[1][:, 2] for _ in range(20)])

    shares = (tokens[:, None] == ids).float().mean(dim=0).tolist()
    assert shares == pytest.approx([0.1 / 0.91, 0.45 / 0.91, 0.36 / 0.91, 0], abs=0.01)
    assert torch.isin(tokens, ids[:3]).all()


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_the_sampler_gives_the_targets_distribution_at_every_position(verification):
    target, draft = constant([0.1, 0.5, 0.4], CUDA), constant([0.6, 0.35, 0.05], CUDA)
    requests = copies(8000, temperature=1, max_tokens=3)

    outputs = generate(make_sampler(verification), requests, target, draft, k=2)

    for tokens in zip(*outputs, strict=True):
        assert frequencies(tokens, 3) == pytest.approx([0.1, 0.5, 0.4], abs=0.022)
