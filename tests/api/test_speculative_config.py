from types import SimpleNamespace

import pytest
import torch

from specstep import (
    LLM,
    DraftTargetDecodingConfig,
    EagleDecodingConfig,
    KvCacheConfig,
    LlmRequest,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
    ScheduledRequests,
)
from specstep.settings import Settings
from specstep.speculative_config import apply_speculative_config
from support.checkpoints import table_checkpoint
from support.engines import counting_table
from support.heads import HEADS
from support.pairs import engines, visible

PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [9, 8]]


def run(model, **arguments):
    with LLM(model, **arguments) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=12, ignore_eos=True))
    return visible(results), [result.speculation for result in results]


def eagle(**fields):
    return EagleDecodingConfig(speculative_model="head", **fields)


def test_a_tensorrt_llm_script_runs_as_the_plain_arguments_do(pair):
    expected = run(pair.target, draft=pair.draft, draft_len=3)
    fields = {"decoding_type": "Draft_Target", "max_draft_len": 3, "max_concurrency": None}
    for config in (
        DraftTargetDecodingConfig(max_draft_len=3, speculative_model_dir=pair.draft),
        SimpleNamespace(**fields, speculative_model=pair.draft),
    ):
        script = {"backend": "pytorch", "disable_overlap_scheduler": True}
        assert run(pair.target, speculative_config=config, **script) == expected
    assert all(stats.drafted for stats in expected[1])


def test_the_heads_configs_run_as_the_plain_arguments_do(tmp_path):
    torch.manual_seed(0)
    head, mimo = HEADS["eagle3"](tmp_path / "eagle"), HEADS["mimo"](tmp_path / "mimo")
    config = EagleDecodingConfig(
        max_draft_len=2, speculative_model_dir=head.draft, eagle3_layers_to_capture={0, 2, 5}
    )
    with LLM(head.target, speculative_config=config) as llm:
        assert engines(llm)[1].hidden_layers == [1, 3, 6]
    config = MTPDecodingConfig(num_nextn_predict_layers=2, speculative_model=str(mimo.target))
    assert run(mimo.target, speculative_config=config) == run(mimo.target, draft="mtp", draft_len=2)


def theirs(kind, **fields):
    chain = {"max_draft_len": 3, "max_total_draft_tokens": 3, "greedy_sampling": True}
    return SimpleNamespace(decoding_type=kind, **chain | fields)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (eagle(), {"draft": "head"}),
        (theirs("Eagle3", speculative_model="head"), {"draft": "head", "draft_len": 3}),
        (theirs("MTP", num_nextn_predict_layers=1), {"draft": "mtp", "draft_len": 3}),
        (
            eagle(eagle3_layers_to_capture={-1, 28, 1}),
            {"draft": "head", "draft_layers": [2, 29, "norm"]},
        ),
        (
            eagle(max_draft_len=3, use_dynamic_tree=True, dynamic_tree_max_topK=4),
            {"draft": "head", "draft_len": 3, "max_total_draft_tokens": 12},
        ),
        (
            theirs("MTP", use_dynamic_tree=True, dynamic_tree_max_topK=4, max_total_draft_tokens=7),
            {"draft": "mtp", "draft_len": 3, "max_total_draft_tokens": 7},
        ),
    ],
)
def test_a_heads_config_becomes_settings(config, expected):
    assert apply_speculative_config(Settings(model="m"), config) == Settings(model="m", **expected)


@pytest.mark.parametrize(
    ("make", "field", "value"),
    [
        (eagle, "eagle_choices", [[0], [0, 0]]),
        (eagle, "greedy_sampling", False),
        (eagle, "posterior_threshold", 0.3),
        (eagle, "eagle3_model_arch", "mistral_large3"),
        (eagle, "eagle3_layers_to_capture", {-2}),
        (eagle, "eagle3_layers_to_capture", 3),
        (eagle, "use_dynamic_tree", True),
        (eagle, "max_total_draft_tokens", 65),
        (MTPDecodingConfig, "use_relaxed_acceptance_for_thinking", True),
        (MTPDecodingConfig, "use_mtp_vanilla", True),
        (MTPDecodingConfig, "num_nextn_predict_layers", -1),
    ],
)
def test_a_heads_field_that_cannot_be_followed_is_refused_by_name(make, field, value):
    with pytest.raises(ValueError, match=field):
        make(**{field: value})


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
        ({"speculative_config": SimpleNamespace(decoding_type="Medusa")}, "not 'Medusa'"),
        ({"speculative_config": MTPDecodingConfig(speculative_model="x")}, "must be the target"),
        (
            {"speculative_config": eagle(eagle3_layers_to_capture={1}), "draft_layers": [1]},
            "sets draft_layers",
        ),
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
