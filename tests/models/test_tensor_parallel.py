"""The model split over ranks, which here are threads."""

import pytest
import torch

from specstep.core.feed import Feed
from specstep.models import memory
from specstep.models.loading import EngineOptions, random_engine
from support.checkpoints import table_checkpoint, tiny_checkpoint
from support.native import assert_same_logits, native_engine, on_thread_ranks, random_tokens


def heads(query, kv):
    return {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": 16}


def prefill_and_verify(engine):
    first, second = (random_tokens(n, seed=n, vocab=engine.vocab_size) for n in (21, 6))
    logits = [
        engine.forward([Feed(0, first, 9, num_logits=0)]),
        engine.forward([Feed(0, first, 20, num_logits=3), Feed(1, second, 5)]),
        engine.forward([Feed(1, second, 6), Feed(0, first, 21, [1, 2], num_logits=3)]),
    ]
    return torch.cat(logits)


def assert_same_on_any_ranks(model, **options):
    alone = native_engine(model, **options)
    expected = prefill_and_verify(alone)
    for size in (2, 3, 4):
        for logits in on_thread_ranks(
            size,
            lambda rank: prefill_and_verify(native_engine(model, communicator=rank, **options)),
        ):
            assert_same_logits(alone, logits, expected)


@pytest.mark.parametrize(
    "config",
    [
        {**heads(9, 3), "tie_word_embeddings": True, "dtype": torch.bfloat16},
        {**heads(15, 5), "attention_bias": True, "mlp_bias": True},
        {**heads(2, 1), "family": "qwen3", "vocab_size": 300},
        {**heads(4, 4), "family": "qwen2", "hidden_size": 50, "intermediate_size": 37},
        {**heads(6, 2), "family": "mistral", "sliding_window": 8, "dtype": torch.float16},
    ],
)
def test_logits_have_the_same_bits_on_one_to_four_ranks(tmp_path, config):
    assert_same_on_any_ranks(tiny_checkpoint(tmp_path, **config))


def test_so_do_those_of_int8_models(tmp_path):
    model = tiny_checkpoint(tmp_path, **heads(9, 3))
    if native_engine(model).kernels == "reference":
        pytest.skip("the float16 cache magnifies the reference's rounding")
    assert_same_on_any_ranks(model, quantization="int8")


def test_a_vocabulary_may_be_smaller_than_the_number_of_ranks(tmp_path):
    assert_same_on_any_ranks(table_checkpoint(tmp_path, torch.randn(3, 3)))


def test_each_of_two_ranks_holds_about_half_of_the_weights_and_only_its_kv_heads():
    config = {
        "model_type": "llama",
        "vocab_size": 2048,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 1,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }

    def held(rank):
        engine = random_engine(config, EngineOptions(communicator=rank, kv_cache_tokens=16))
        engine.forward([Feed(0, [1], 1)])
        return engine.weight_bytes, engine.cache_bytes_in_use

    [(all_weights, whole_cache)] = on_thread_ranks(1, held)
    for weights, cache in on_thread_ranks(2, held):
        assert weights <= 0.55 * all_weights
        assert cache * 3 == whole_cache * 2


def test_ranks_with_unequal_shares_agree_on_the_caches_capacity(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 2**20)
    model = tiny_checkpoint(tmp_path, **heads(3, 3))
    first, second = on_thread_ranks(2, lambda rank: native_engine(model, communicator=rank))
    assert 0 < first.cache_tokens == second.cache_tokens == first.max_seq_len < 2048
