"""A tiny target and draft, through the real executor on the Triton kernels."""

import time

import pytest
import torch

pytest.importorskip("triton")

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from specstep.core.errors import ModelLoadError
from specstep.models.loading import EngineOptions, random_engine
from specstep.ops.gpu.trials import assert_rows_close
from support.checkpoints import perturbed_checkpoint, table_checkpoint, tiny_checkpoint
from support.native import fresh_logits, native_engine, on_thread_ranks, random_tokens
from support.trees import lineage, tree_feed
from support.triton_device import DEVICE, ON_GPU, gpu_or_interpreter

pytestmark = [*gpu_or_interpreter, pytest.mark.filterwarnings("error:specstep")]

DRAFT_LEN = 4 if ON_GPU else 2


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    layers = 2 if ON_GPU else 1
    target = tiny_checkpoint(
        folder / "target", "qwen3", dtype=torch.bfloat16, num_hidden_layers=layers
    )
    return target, perturbed_checkpoint(target, folder / "draft", 0.05)


def load(model, **options):
    return native_engine(model, device=DEVICE, kv_cache_tokens=8192, **options)


def start(target, draft, prompts, params):
    args = TorchSampler.Args(
        max_seq_len=2048, max_num_sequences=32, max_draft_len=DRAFT_LEN, verification="auto"
    )
    sampler = TorchSampler(args)
    executor = PyExecutor(target, sampler, draft and ModelDrafter(draft, sampler, DRAFT_LEN))
    requests = [LlmRequest(index, prompt, params) for index, prompt in enumerate(prompts)]
    for request in requests:
        executor.add_request(request)
    return executor, requests


def generate(target, draft, prompts, params):
    executor, requests = start(target, draft, prompts, params)
    while executor.has_requests:
        executor.step()
    assert {request.finish_reason for request in requests} == {"length"}
    return requests


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"temperature": 0.9, "top_p": 0.9, "seed": 7}, marks=pytest.mark.gpu)],
    ids=["greedy", "seeded"],
)
def test_speculation_gives_the_text_of_plain_decoding(pair, options):
    target, draft = load(pair[0]), load(pair[1], quantization="int8")
    prompts = [random_tokens(count, count) for count in ((3, 70, 9, 300, 20) if ON_GPU else (3,))]
    params = SamplingParams(max_tokens=80 if ON_GPU else 6, **options)

    speculative = generate(target, draft, prompts, params)
    plain = [generate(target, None, [prompt], params)[0] for prompt in prompts]

    assert [request.tokens for request in speculative] == [request.tokens for request in plain]
    assert sum(request.speculation.accepted for request in speculative) > 0
    assert target.decoder.backend.name == draft.decoder.backend.name == "triton"


def test_a_tree_gets_the_logits_of_its_chains(pair):
    engine, parents = load(pair[0]), [-1, -1, 1]
    prompts, drafts = [[4, 5], [6]], [7, 8, 9]

    found = engine.forward([tree_feed(i, each, drafts, parents) for i, each in enumerate(prompts)])

    for logits, prompt in zip(found.chunk(2), prompts, strict=True):
        chain = prompt + [drafts[node] for node in lineage(parents, 2)]
        assert torch.equal(logits[2:], fresh_logits(engine, chain, 2))
    assert engine.decoder.backend.name == "triton"


@pytest.mark.gpu
def test_logits_equal_the_cpu_kernels(pair):
    tokens = random_tokens(150)

    actual, expected = (fresh_logits(loader(pair[0]), tokens) for loader in (load, native_engine))

    assert_rows_close(actual, expected, torch.bfloat16)


@pytest.mark.gpu
def test_graphs_give_the_bits_of_plain_launches(pair):
    graphed, eager = load(pair[0]), load(pair[0], cuda_graphs=False)

    sequences = [random_tokens(count, seed) for seed in range(3) for count in (1, 5, 8, 20)]
    actual, expected = ([fresh_logits(e, tokens) for tokens in sequences] for e in (graphed, eager))

    assert torch.equal(torch.cat(actual), torch.cat(expected))
    assert len(graphed.run_decoder.replays) == 2


@pytest.mark.gpu
def test_three_ranks_give_the_bits_of_one(pair):
    tokens = random_tokens(40)
    expected = fresh_logits(load(pair[0]), tokens)

    results = on_thread_ranks(
        3, lambda ranks: fresh_logits(load(pair[0], communicator=ranks), tokens)
    )

    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.8, "top_p": 0.9}, {"seed": 3, "top_k": 20, "logprobs": 2}],
    ids=["greedy", "sampled", "seeded with logprobs"],
)
def test_a_speculative_step_waits_for_the_device_once(pair, options, monkeypatch):
    prompts = [random_tokens(count) for count in (4, 30, 11)]
    executor, requests = start(*map(load, pair), prompts, SamplingParams(**options))
    for _ in range(4):  # The first steps check the kernels, and capture the graphs.
        executor.step()
    waits, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    monkeypatch.delattr(torch.cuda, "synchronize")
    drafted = requests[0].speculation.drafted

    torch.cuda.set_sync_debug_mode("error")  # Any wait but for an event raises.
    try:
        for _ in range(10):
            executor.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert len(waits) == 10
    assert requests[0].speculation.drafted - drafted == 10 * DRAFT_LEN


@pytest.mark.gpu
def test_replayed_steps_draw_fresh_numbers_from_their_own_logits(tmp_path):
    p = torch.tensor([[0.1, 0.5, 0.4], [0.6, 0.1, 0.3], [0.3, 0.3, 0.4]])
    target = load(table_checkpoint(tmp_path / "target", p.log()))
    draft = load(table_checkpoint(tmp_path / "draft", p.flip(1).log()))

    requests = generate(target, draft, [[0]] * 27, SamplingParams(temperature=1, max_tokens=280))

    tokens = torch.tensor([request.tokens for request in requests])
    counts = (3 * tokens[:, :-1] + tokens[:, 1:]).flatten().bincount().view(3, 3)
    torch.testing.assert_close(counts / counts.sum(1, keepdim=True), p, atol=0.04, rtol=0)


@pytest.mark.gpu
def test_a_model_too_large_for_the_device_says_what_to_change():
    sizes = {"hidden_size": 2**20, "vocab_size": 2**20, "intermediate_size": 64}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4096, **sizes}

    with pytest.raises(ModelLoadError, match=r"too little memory for the weights.*int8"):
        random_engine(config, EngineOptions(device=DEVICE))


@pytest.mark.gpu
def test_the_stages_times_are_read_from_the_stream(pair):
    executor, _ = start(*map(load, pair), [[1, 2, 3]], SamplingParams(max_tokens=20))
    began = time.perf_counter()
    while executor.has_requests:
        executor.step()
    seconds = executor.stats.seconds.values()
    assert min(seconds) > 0 and sum(seconds) < time.perf_counter() - began
