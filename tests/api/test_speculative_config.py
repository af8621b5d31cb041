from types import SimpleNamespace

import pytest

from specstep import (
    LLM,
    DraftTargetDecodingConfig,
    KvCacheConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from support.pairs import engines, visible

PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [9, 8]]


def run(model, **arguments):
    with LLM(model, **arguments) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=12, ignore_eos=True))
    return visible(results), [result.speculation for result in results]


def test_a_tensorrt_llm_script_runs_as_the_plain_arguments_do(pair):
    expected = run(pair.target, draft=pair.draft, draft_len=3)
    theirs = {"decoding_type": "Draft_Target", "max_draft_len": 3, "max_concurrency": None}
    for config in (
        DraftTargetDecodingConfig(max_draft_len=3, speculative_model_dir=pair.draft),
        SimpleNamespace(**theirs, speculative_model=pair.draft),
    ):
        script = {"backend": "pytorch", "disable_overlap_scheduler": True}
        assert run(pair.target, speculative_config=config, **script) == expected
    assert all(stats.drafted for stats in expected[1])


def test_the_ngram_config_selects_the_ngram_drafter(pair):
    config = NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=3, is_public_pool=False)
    expected = run(pair.target, draft="ngram", draft_len=2)
    assert run(pair.target, speculative_config=config) == expected


def test_the_cache_config_sizes_the_cache(pair):
    config = KvCacheConfig(enable_block_reuse=False, max_tokens=64, free_gpu_memory_fraction=0.5)
    with LLM(pair.target, kv_cache_config=config) as llm:
        assert engines(llm)[0].cache_tokens == 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"speculative_config": SimpleNamespace(decoding_type="Eagle")}, "not 'Eagle'"),
        ({"speculative_config": {"max_draft_len": 3}}, "speculative_config must be"),
        ({"speculative_config": NGramDecodingConfig(), "draft_len": 2}, "not both"),
        ({"kv_cache_config": 0.9}, "kv_cache_config must be"),
        ({"kv_cache_config": KvCacheConfig(max_tokens=64), "kv_cache_tokens": 32}, "not both"),
    ],
)
def test_configs_that_cannot_be_followed_are_refused_before_loading(arguments, message):
    with pytest.raises(ValueError, match=message):
        LLM("no/such-model", **arguments)


def test_a_bad_config_is_refused_when_it_is_made():
    with pytest.raises(ValueError, match="needs one speculative_model"):
        DraftTargetDecodingConfig(max_draft_len=3)
    with pytest.raises(ValueError, match="max_draft_len must be"):
        NGramDecodingConfig(max_draft_len=-1)
