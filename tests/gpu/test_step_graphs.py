"""A captured step on the Triton kernels gives the bits of the eager one."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch

pytest.importorskip("triton")

from specstep import LLM, LlmRequest, ModelDrafter, PyExecutor, SamplingParams
from support.checkpoints import perturbed_checkpoint, tiny_checkpoint
from support.engines import make_sampler, run
from support.graphs import capturing
from support.native import native_engine
from support.pairs import visible
from support.step_options import DRAFTS, generate_all
from support.triton_device import DEVICE, ON_GPU, gpu_or_interpreter

pytestmark = [
    *gpu_or_interpreter,
    pytest.mark.filterwarnings("error:specstep", "ignore:the target has kept"),
]


def test_a_tree_step_gives_the_eager_steps_tokens_and_logprobs(tmp_path):
    target = tiny_checkpoint(tmp_path / "target", "llama", num_hidden_layers=1)
    draft = perturbed_checkpoint(target, tmp_path / "draft", 0.05)

    def generate(has_graphs):
        with nullcontext() if ON_GPU else capturing():
            own, other = (
                native_engine(each, device=DEVICE, cuda_graphs=has_graphs)
                for each in (target, draft)
            )
        sampler = make_sampler(verification="auto")
        executor = PyExecutor(
            own, sampler, ModelDrafter(other, sampler, 2, 3) if has_graphs else None
        )
        params = SamplingParams(temperature=0.5, seed=1, max_tokens=4, logprobs=1)
        request = LlmRequest(0, [3, 4], params)
        run(executor, [request])
        assert bool(executor.graphs and executor.graphs.steps) == has_graphs
        assert own.kernels == sampler.kernels_on(DEVICE).name == "triton"
        assert bool(request.speculation.accepted) == has_graphs
        return request.tokens, request.py_result.logprobs

    assert generate(True) == generate(False)


@cache
def eager_output(target):
    with LLM(target, device="cuda", cuda_graph_config=None, kv_cache_tokens=4096) as llm:
        return visible(generate_all(llm))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("model", options) for options in DRAFTS),
        *(("eagle3", "chains"), ("eagle3", "trees"), ("mimo", "auto"), ("dspark", "trees")),
    ],
)
def test_seeded_output_is_that_of_plain_eager_decoding(pair, heads, kind, options):
    models = pair if kind == "model" else heads(kind)
    settings = {"draft": models.draft, "max_batch_size": 6, "kv_cache_tokens": 4096}

    with LLM(models.target, device="cuda", **settings | DRAFTS[options]) as llm:
        assert visible(generate_all(llm)) == eager_output(models.target)
        assert llm.engine.executor.graphs.steps


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "quantization"), [("qwen3_moe", None), ("llama", "int4")])
def test_the_same_for_experts_and_rounded_weights(tmp_path, family, quantization):
    target = tiny_checkpoint(tmp_path / "target", family)
    settings = {"device": "cuda", "quantization": quantization, "kv_cache_tokens": 4096}
    with LLM(target, cuda_graph_config=None, **settings) as llm:
        expected = visible(generate_all(llm))

    with LLM(target, draft="ngram", draft_len=3, **settings) as llm:
        assert visible(generate_all(llm)) == expected
        assert llm.engine.executor.graphs.steps


@pytest.mark.gpu
def test_steps_may_come_from_other_streams_and_modes(pair):
    def generate(streams):
        target = native_engine(pair.target, device=DEVICE, kv_cache_tokens=256)
        executor, request = PyExecutor(target, make_sampler()), LlmRequest(0, [3, 4])
        executor.add_request(request)
        torch.cuda.synchronize()
        for step in range(20):
            with torch.cuda.stream(streams[step % len(streams)]), torch.inference_mode(step < 2):
                torch.cuda._sleep(10**7 * (step % 2))  # The next step's stream would overtake it.
                executor.step()
        return request.tokens

    assert generate([torch.cuda.Stream(), torch.cuda.Stream()]) == generate([None])
