from types import SimpleNamespace

import pytest

from specstep import (
    LLM,
    DraftTargetDecodingConfig,
    KvCacheConfig,
    LlmRequest,
    NGramDecodingConfig,
    SamplingParams,
    ScheduledRequests,
)
from support.checkpoints import table_checkpoint
from support.engines import counting_table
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
    config = NGramDecodingConfig(max_draft_len=2, is_public_pool=False)
    expected = run(pair.target, draft="ngram", draft_len=2)
    assert run(pair.target, speculative_config=config) == expected


@pytest.mark.parametrize(
    ("fields", "first_draft"),
    [
        ({}, 6),
        ({"max_matching_ngram_size": 1}, 4),
        ({"max_matching_ngram_size": 2}, 5),
        ({"max_matching_ngram_size": 3}, 6),
        ({"max_matching_ngram_size": 1, "is_use_oldest": False}, 7),
        ({"max_matching_ngram_size": 1, "is_use_oldest": False, "is_keep_all": False}, 4),
    ],
)
def test_the_ngram_configs_fields_choose_what_is_copied(pair, fields, first_draft):
    request = LlmRequest(0, [3, 4, 2, 3, 5, 1, 2, 3, 6, 9, 3, 7, 1, 2, 3])
    with LLM(pair.target, speculative_config=NGramDecodingConfig(max_draft_len=1, **fields)) as llm:
        llm.engine.executor.drafter.prepare_draft_tokens(ScheduledRequests([], [request]))
    assert request.py_draft_tokens[0] == first_draft


@pytest.mark.parametrize("is_public", [False, True])
@pytest.mark.parametrize("salt", [None, "another"])
def test_a_public_pool_copies_from_earlier_requests_of_the_same_salt(tmp_path, is_public, salt):
    config = NGramDecodingConfig(max_draft_len=4, is_use_oldest=True, is_public_pool=is_public)
    model, params = table_checkpoint(tmp_path, counting_table(26)), SamplingParams(max_tokens=16)
    with LLM(model, speculative_config=config, enable_prefix_caching=False) as llm:
        llm.generate([0], params)
        [second] = llm.generate([0], params, cache_salt=salt)
    assert second.speculation.accepted == (12 if is_public and salt is None else 0)


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_the_caches_keep_to_their_fraction_of_the_free_memory(pair, monkeypatch, max_tokens):
    monkeypatch.setattr("specstep.models.memory.available_bytes", lambda device: 4 << 20)

    def cache_bytes(fraction, draft=None):
        config = KvCacheConfig(free_gpu_memory_fraction=fraction, max_tokens=max_tokens)
        with LLM(pair.target, draft=draft, kv_cache_config=config, device="cpu") as llm:
            return sum(2 * c.keys.nbytes for each in engines(llm) for c in each.decoder.caches)

    assert (cache_bytes(0.25), cache_bytes(0.5)) == (1 << 20, 2 << 20)
    assert 1.5 * 2**20 < cache_bytes(0.5, pair.draft) <= 2 << 20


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
        ({"kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=9)}, "at most 1"),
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
