"""Scripts of the shapes of TensorRT-LLM's examples, after the steps that the manual lists."""

import asyncio
import logging
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from specstep import (
    LLM,
    AutoDecodingConfig,
    CudaGraphConfig,
    DraftTargetDecodingConfig,
    EagleDecodingConfig,
    GuidedDecodingParams,
    KvCacheConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from support.checkpoints import table_checkpoint
from support.engines import counting_table
from support.heads import HEADS
from support.pairs import engines, is_idle, visible

PROMPTS = ["one two one two one", "The sea"]
# What the advanced quick start passes when it is given no flags.
RUNTIME = {
    "backend": "pytorch",
    "dtype": "float16",
    "disable_overlap_scheduler": False,
    "kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=0.9, dtype="auto"),
    "attn_backend": "TRTLLM",
    "cuda_graph_config": None,
    "load_format": "auto",
    "print_iter_log": False,
    "enable_iter_perf_stats": False,
    "torch_compile_config": None,
    "sampler_type": "auto",
    "max_seq_len": None,
    "max_batch_size": 2048,
    "max_num_tokens": 8192,
    "enable_attention_dp": False,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    **{f"moe_{kind}_parallel_size": -1 for kind in ("expert", "tensor", "cluster")},
    "enable_chunked_prefill": False,
    "gather_generation_logits": True,
    "max_beam_width": 1,
}
SAMPLING = {
    **dict.fromkeys(("temperature", "top_k", "top_p", "additional_model_outputs")),
    **dict.fromkeys(("return_context_logits", "use_beam_search", "logprobs"), False),
    "max_tokens": 12,
    "n": 1,
    "best_of": 1,
    "return_generation_logits": True,
}


def script(algorithm, pair, folder):
    if algorithm == "MTP":
        target = HEADS["mimo"](folder).target
        tuning = {"relaxed_topk": 10, "relaxed_delta": 0.01, "mtp_eagle_one_model": False}
        return target, MTPDecodingConfig(num_nextn_predict_layers=1, **tuning)
    if algorithm == "EAGLE3":
        head = HEADS["eagle3"](folder)
        return head.target, EagleDecodingConfig(
            max_draft_len=3,
            speculative_model_dir=head.draft,
            eagle3_one_model=True,
            eagle_choices=None,
        )
    return pair.target, {
        "DRAFT": DraftTargetDecodingConfig(max_draft_len=3, speculative_model_dir=pair.draft),
        "NGRAM": NGramDecodingConfig(max_draft_len=3, is_keep_all=True, is_public_pool=True),
        "AUTO": AutoDecodingConfig(),
    }[algorithm]


@pytest.mark.parametrize("algorithm", ["MTP", "EAGLE3", "DRAFT", "NGRAM", "AUTO"])
def test_the_quick_start_gives_plain_decodings_tokens_and_logits(algorithm, pair, tmp_path):
    model, config = script(algorithm, pair, tmp_path)
    with LLM(model=model, speculative_config=config, **RUNTIME) as llm:
        results = llm.generate(PROMPTS, SamplingParams(**SAMPLING), use_tqdm=False)
    with LLM(model, draft_len=0, dtype="float16") as llm:
        plain = llm.generate(PROMPTS, SamplingParams(max_tokens=12, return_generation_logits=True))
    assert visible(results) == visible(plain)
    for ours, theirs in zip(results, plain, strict=True):
        assert torch.equal(ours.outputs[0].generation_logits, theirs.outputs[0].generation_logits)


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
@pytest.mark.parametrize("tree", [None, 10])
def test_generation_logits_are_transformers_raw_rows(pair, rule, tree):
    params = SamplingParams(
        max_tokens=20, temperature=1.5, n=2, logit_bias={5: 3}, return_generation_logits=True
    )
    drafts = {"draft": pair.draft, "draft_len": 3, "max_total_draft_tokens": tree}
    with LLM(pair.target, **drafts, verification=rule, random_seed=0) as llm:
        [result] = llm.generate(PROMPTS[0], params)
        assert (
            llm.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].generation_logits is None
        )
    model, prompt = AutoModelForCausalLM.from_pretrained(pair.target), result.prompt_token_ids
    assert result.speculation.accepted
    for output in result.outputs:
        rows = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(output.generation_logits, rows, atol=1e-4, rtol=0)


def test_a_streaming_call_gives_the_text_so_far_and_what_is_new(pair):
    params = SamplingParams(
        max_tokens=16, temperature=1, seed=3, n=3, logprobs=True, return_generation_logits=True
    )

    async def collect(llm):
        parts = llm.generate_async(PROMPTS[0], sampling_params=params, streaming=True)
        return [part async for part in parts]

    with LLM(pair.target, draft=pair.draft, draft_len=3) as llm:
        [whole], parts = llm.generate(PROMPTS[0], params), asyncio.run(collect(llm))
        assert all(o.text_diff == o.text for p in llm.stream("a", params) for o in p.outputs)
        assert is_idle(llm)
    assert parts[-1].outputs == whole.outputs and parts[-1].finished
    for index, expected in enumerate(whole.outputs):
        outputs, text = [part.outputs[index] for part in parts], ""
        for output in outputs:
            text += output.text_diff
            assert output.text == text
        assert [t for output in outputs for t in output.token_ids_diff] == expected.token_ids
        assert [t for output in outputs for t in output.logprobs_diff] == expected.logprobs
        rows = torch.cat([o.generation_logits for o in outputs if o.token_ids_diff])
        assert torch.equal(rows, expected.generation_logits)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "bc", "stop"),
        ({"end_id": 2}, "b", "stop"),
        ({"end_id": 5}, "bcde", "stop"),
        ({"end_id": -1}, "bcdefg", "length"),
        ({"end_id": 2, "ignore_eos": True}, "bcdefg", "length"),
        ({"end_id": 2, "guided_decoding": GuidedDecodingParams(regex="b+")}, "b", "stop"),
    ],
)
def test_end_id_replaces_the_models_eos(tmp_path, options, text, reason):
    model = table_checkpoint(tmp_path, counting_table(8), eos_token_id=3)
    with LLM(model, draft=model, draft_len=4) as llm:
        [output] = llm.generate("a", SamplingParams(max_tokens=6, **options))[0].outputs
        with pytest.raises(ValueError, match="end_id is out of range"):
            llm.generate("a", SamplingParams(end_id=8))
    assert (output.text, output.finish_reason, output.stop_reason) == (text, reason, None)


def test_only_none_turns_the_graphs_off(pair):
    for arguments, has_graphs in (
        ({}, True),
        ({"cuda_graph_config": CudaGraphConfig(batch_sizes=[1])}, True),
        ({"cuda_graph_config": None}, False),
    ):
        with LLM(pair.target, draft=pair.draft, draft_len=1, **arguments) as llm:
            assert [each.cuda_graphs for each in engines(llm)] == [has_graphs] * 2


def test_arguments_that_only_tune_are_logged(pair, caplog):
    caplog.set_level(logging.INFO, "specstep")
    LLM(pair.target, kv_cache_config=KvCacheConfig(), cuda_graph_config=CudaGraphConfig())
    assert not caplog.text
    graphs = CudaGraphConfig(batch_sizes=[1], enable_padding=True)
    theirs = SimpleNamespace(decoding_type="NGram", max_draft_len=2, max_concurrency=4)
    tuning = {"attn_backend": "FLASHINFER", "enable_chunked_prefill": True}
    LLM(pair.target, cuda_graph_config=graphs, speculative_config=theirs, **tuning)
    SamplingParams(pad_id=0)
    for name in (*tuning, "batch_sizes", "enable_padding", "max_concurrency", "pad_id"):
        assert caplog.text.count(name) == 1


def load(**arguments):
    return LLM("no/such-model", **arguments)


def their_cache(**fields):
    return load(kv_cache_config=SimpleNamespace(enable_block_reuse=True, max_tokens=None, **fields))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (load, "max_beam_width", 2),
        (load, "pipeline_parallel_size", 2),
        (load, "load_format", "dummy"),
        (load, "attn_backend", "FLASHINFER_STAR_ATTENTION"),
        (load, "cuda_graph_config", False),
        (KvCacheConfig, "dtype", "fp8"),
        (their_cache, "max_attention_window", [64]),
        (CudaGraphConfig, "batch_sizes", [0]),
        (NGramDecodingConfig, "prompt_lookup_num_tokens", 3),
        (SamplingParams, "best_of", 2),
        (SamplingParams, "use_beam_search", True),
        (SamplingParams, "embedding_bias", torch.zeros(4)),
        (SamplingParams, "return_context_logits", True),
        (SamplingParams, "end_id", -2),
    ],
)
def test_what_would_change_the_output_is_refused_by_name(make, name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})


@pytest.mark.parametrize(
    ("make", "name", "nearest"),
    [
        (load, "max_model_len", "max_seq_len"),
        (load, "speculative_cfg", "speculative_config"),
        (SamplingParams, "temprature", "temperature"),
        (SamplingParams, "max_new_tokens", "max_tokens"),
        (NGramDecodingConfig, "draft_len", "max_draft_len"),
        (EagleDecodingConfig, "speculative_dir", "speculative_model_dir"),
        (CudaGraphConfig, "batch_size", "batch_sizes"),
    ],
)
def test_an_unknown_argument_is_given_the_nearest_of_ours(make, name, nearest):
    with pytest.raises(TypeError, match=f"no argument '{name}'; the nearest is '{nearest}'"):
        make(**{name: 1})
