"""GGUF files, written by the `gguf` package, run as the checkpoints that they came from."""

import json
import struct

import pytest
import torch
import transformers

from specstep import LLM, ModelLoadError, SamplingParams, load_engine
from specstep.models.checkpoint import Checkpoint
from specstep.models.gguf import names
from specstep.models.gguf.vocabulary import Vocabulary
from specstep.models.native_engine import NativeEngine
from support.checkpoints import EOS_ID, START_ID, tiny_checkpoint
from support.cli import json_lines, specstep
from support.gguf_files import write_gguf
from support.native import assert_same_logits, fresh_logits, native_engine, on_thread_ranks
from support.quantised import TOKENS, assert_near, logits_of
from support.sentencepiece import IDS, MERGES, NAMES, SPECIALS, sentencepiece_tokenizer
from support.updates import logits, saved_with, stored, trained

on_both = pytest.mark.parametrize("backend", ["native", "transformers"])
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=264)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="module")
def q8(model, tmp_path_factory):
    return write_gguf(model, tmp_path_factory.mktemp("q8") / "tiny-Q8_0.gguf", "Q8_0")


def q4_k_m(name):
    return "Q6_K" if "v_proj" in name or "lm_head" in name else "Q4_K"


@on_both
@pytest.mark.parametrize(
    "config",
    [
        {"family": "llama", "attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
        {"family": "mistral", "tie_word_embeddings": True},
        {"family": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {
            "family": "qwen3",
            "head_dim": 32,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            },
        },
    ],
)
def test_each_family_gives_its_checkpoints_logits(tmp_path, config, backend):
    folder = tiny_checkpoint(tmp_path / "model", **config)
    path = write_gguf(folder, tmp_path / "model.gguf")
    assert_near(logits_of(path, backend=backend), logits_of(folder), 1e-5)


@on_both
def test_llama_3s_rotary_factors(tmp_path, backend):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 32
    folder = tiny_checkpoint(tmp_path / "model", rope_scaling=rope)
    slowed = transformers.AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb.inv_freq
    factors = (10000 ** -(torch.arange(8) / 8) / slowed).numpy()
    path = write_gguf(
        folder, tmp_path / "m.gguf", edit=lambda out: out.add_tensor("rope_freqs.weight", factors)
    )
    assert_near(logits_of(path, backend=backend), logits_of(folder), 1e-5)


def test_yarns_attn_factor_does_not_replace_its_gain(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    folder = tiny_checkpoint(tmp_path / "m", "qwen3", rope_scaling=rope | {"attn_factor": 0.878})
    path = write_gguf(
        folder, tmp_path / "m.gguf", edit=lambda out: out.add_rope_scaling_yarn_attn_factor(0.878)
    )
    assert_near(logits_of(path), logits_of(folder, backend="transformers"), 1e-5)


@pytest.mark.parametrize(
    ("family", "experts"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    ],
)
def test_experts(model, tmp_path, family, experts):
    shape = json.loads((model / "config.json").read_text())
    del shape["model_type"], shape["architectures"]
    shape |= experts | {"num_experts_per_tok": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    # Rounding the inputs of other layers could tip a router.
    path = write_gguf(
        tmp_path / "model",
        tmp_path / "m.gguf",
        lambda name: "Q8_0" if "layers.1." in name and "experts" in name else "F32",
        twin=tmp_path / "twin",
    )
    assert_near(logits_of(path), logits_of(tmp_path / "twin", backend="transformers"))


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q5_1", "Q5_K", q4_k_m])
def test_each_type_gives_the_logits_of_the_weights_that_gguf_dequantises(wide, tmp_path, kind):
    path = write_gguf(wide, tmp_path / "model.gguf", kind, twin=tmp_path / "twin")
    engine, is_float = load_engine(path, kv_cache_tokens=64), kind in ("F16", "BF16")
    assert_near(fresh_logits(engine, TOKENS), logits_of(tmp_path / "twin"), 0.03)
    assert (engine.stored_format is None) == is_float


def test_transformers_runs_blocks_too(q8):
    assert_near(logits_of(q8, backend="transformers"), logits_of(q8))


def test_a_type_without_kernels_is_widened_with_a_warning(model, tmp_path, caplog):
    path = write_gguf(model, tmp_path / "model.gguf", "Q4_1", twin=tmp_path / "twin")
    assert_near(logits_of(path), logits_of(tmp_path / "twin"), 0.005)
    assert "Q4_1" in caplog.text and "memory" in caplog.text


def test_widened_and_stored_matrices_share_a_fused_layer(model, tmp_path):
    kinds = {"q_proj": "BF16", "k_proj": "Q4_1", "gate_proj": "Q4_1"}
    path = write_gguf(
        model,
        tmp_path / "model.gguf",
        lambda name: kinds.get(name.split(".")[-2], "Q8_0"),
        twin=tmp_path / "twin",
    )
    assert_near(logits_of(path), logits_of(tmp_path / "twin"))


def test_ranks_give_the_same_bits(wide, tmp_path):
    path = write_gguf(wide, tmp_path / "model.gguf", q4_k_m)
    alone = native_engine(path)
    for each in on_thread_ranks(
        3, lambda rank: fresh_logits(native_engine(path, communicator=rank), TOKENS)
    ):
        assert_same_logits(alone, each, fresh_logits(alone, TOKENS))


def test_a_token_has_the_same_bits_in_any_pass(wide, tmp_path):
    engine = native_engine(write_gguf(wide, tmp_path / "model.gguf", q4_k_m))
    whole = fresh_logits(engine, TOKENS)
    for count in (1, 5):
        assert_same_logits(engine, fresh_logits(engine, TOKENS[:count]), whole[:count])


def test_a_split_file_is_read_from_any_part_and_needs_them_all(model, q8, tmp_path):
    write_gguf(model, tmp_path / "tiny-Q8_0.gguf", "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    for name in (first, third, tmp_path, f"{tmp_path}:q8_0"):
        assert torch.equal(logits_of(name), logits_of(q8))
    second.rename(tmp_path / "alone.gguf")
    with pytest.raises(ModelLoadError, match=f"{second.name} is missing"):
        load_engine(first)
    with pytest.raises(ModelLoadError, match=r"split\.count"):
        load_engine(tmp_path / "alone.gguf")


def test_the_tokenizer_template_and_stops_come_from_the_file(model, tmp_path):
    def edit(out):
        out.add_eot_token_id(START_ID)
        out.add_float32("general.sampling.temp", 0.6)

    # Ollama's files have no suffix.
    path = write_gguf(model, tmp_path / "sha256-00", edit=edit)
    ours, theirs = LLM(path), LLM(model)
    messages = [{"role": "user", "content": "naïve 猫 12"}]
    [result], [expected] = (llm.chat(messages, GREEDY) for llm in (ours, theirs))
    assert result.prompt_token_ids == expected.prompt_token_ids
    assert result.outputs[0].text == expected.outputs[0].text
    assert ours.tokenizer.get_vocab() == theirs.tokenizer.get_vocab()
    assert ours.engine.checkpoint.eos_token_ids == (EOS_ID, START_ID)
    assert ours.get_default_sampling_params().temperature == 0.6
    assert LLM(model, tokenizer=path).tokenizer.encode("<|end|>a") == [EOS_ID, 97]


def test_a_sentencepiece_vocabulary():
    kinds = [3] * len(SPECIALS) + [6] * 256 + [1] * (len(NAMES) - len(SPECIALS) - 256)
    scores = [-IDS[name] if name in map("".join, MERGES) else 0 for name in NAMES]
    given = {"model": "llama", "tokens": NAMES, "token_type": kinds, "scores": scores}
    vocabulary = Vocabulary({f"tokenizer.ggml.{key}": value for key, value in given.items()})
    ours, theirs = vocabulary.tokenizer(), sentencepiece_tokenizer(legacy=True)
    for text in ("no ab", "  a 猫é", "[INST] b[/INST]no</s>"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
    assert vocabulary.stop_ids() == [2]


def test_an_added_token_that_ends_a_turn_stops_but_an_ordinary_one_does_not():
    given = {"tokens": ["</s>", "<|im_end|>", "<|endoftext|>"], "token_type": [1, 4, 3]}
    vocabulary = Vocabulary({f"tokenizer.ggml.{key}": value for key, value in given.items()})
    assert sorted(vocabulary.stop_ids()) == [1, 2]


def test_an_unknown_pre_tokenizer_needs_another_tokenizer(model, tmp_path):
    path = write_gguf(model, tmp_path / "m.gguf", edit=lambda out: out.add_tokenizer_pre("novel"))
    with pytest.raises(ModelLoadError, match=r"'novel'.*tokenizer="):
        LLM(path)
    assert LLM(path, tokenizer=model).tokenizer.encode("a") == [97]


def test_a_quantised_draft_stays_as_stored_and_a_float_one_is_rounded(model, q8, tmp_path):
    target = load_engine(q8)
    draft = load_engine(q8, draft_for=target)
    assert (draft.quantization, draft.stored_format) == (None, "GGUF Q8_0")
    f16 = write_gguf(model, tmp_path / "model.gguf", "F16")
    assert load_engine(f16, draft_for=target).quantization == "int8"
    [plain], [drafted] = (LLM(q8, draft=d, draft_len=3).generate("ab", GREEDY) for d in (None, q8))
    assert drafted.outputs[0].token_ids == plain.outputs[0].token_ids
    assert drafted.speculation.steps < plain.speculation.steps
    for options in ({"quantization": "int8"}, {"draft": q8, "draft_quantization": "int4"}):
        with pytest.raises(ModelLoadError, match=r"stored quantised \(GGUF Q8_0\)"):
            LLM(q8, **options)


def test_a_file_pairs_with_its_own_checkpoint_without_translation(model, q8):
    for target, draft in ((q8, model), (model, q8)):
        assert isinstance(load_engine(draft, draft_for=load_engine(target)), NativeEngine)


def test_only_an_unquantised_file_takes_new_weights(model, tmp_path):
    path = write_gguf(model, tmp_path / "q.gguf", "Q5_0", edit=lambda out: out.add_file_type(15))
    tensors = trained(stored(model))
    with pytest.raises(ValueError, match=r"stored quantised \(GGUF Q4_K_M\)"):
        LLM(path).update_weights(tensors)
    llm = LLM(write_gguf(model, tmp_path / "f.gguf"))
    llm.update_weights(tensors)
    assert logits(llm) == logits(LLM(saved_with(model, tmp_path / "new", tensors)))


def test_a_run_from_the_command_line_knows_its_file(model, q8, tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("one\n")
    flags = ("--input", prompts, "--output", output, "--max-tokens", 3)
    assert specstep("generate", "--model", q8, *flags).status == 0
    assert len(json_lines(output.read_text())) == 1 and q8.name in output.read_text()
    other = write_gguf(model, tmp_path / "other.gguf", "Q4_0")
    assert "other weights" in specstep("generate", "--model", other, *flags, "--resume").err


def test_a_tag_picks_one_file():
    files = [
        *("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.Q4_K_M.gguf", "m-IQ4_XS.gguf", "m-bf16.gguf"),
        *("mmproj-f16.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "m-Q4_0-00001-of-00002.gguf"),
        *("F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"),
    ]
    assert names.choose(files, "Q4_0") == "m-Q4_0.gguf"
    assert names.choose(files, "q4_k_m") == "m.Q4_K_M.gguf"
    assert names.choose(files, "F16") == "F16/m-F16-00001-of-00002.gguf"
    for tag, cause in {"Q4_K": "no GGUF file for Q4_K; it has", "Q6_K": "a-Q6_K.*b-Q6_K"}.items():
        with pytest.raises(ValueError, match=cause):
            names.choose(files, tag)


def put(anchor, skip, layout, value):
    """Overwrites the number that lies `skip` bytes after the end of a name."""

    def damage(data):
        struct.pack_into(layout, data, data.index(anchor) + len(anchor) + skip, value)
        return data

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cannot be read as GGUF"),
        (lambda data: b"<html>" + data, "magic"),
        (lambda data: data[:900], "truncated.*tokenizer.ggml.tokens"),
        (lambda data: data[:-100], "truncated.*the tensor"),
        (put(b"GGUF", 0, "<I", 9), "version 9"),
        (put(b"GGUF", 4, "<Q", 2**60), "number of tensors"),
        (put(b"GGUF", 4, "<Q", 30), "overstates"),
        (put(b"GGUF", 12, "<Q", 2**60), "number of settings"),
        (put(b"GGUF", 20, "<Q", 2**63), "overstates the size of a name"),
        (put(b"ggml.tokens", 8, "<Q", 2**61), "overstates the size of tokenizer.ggml.tokens"),
        (put(b"ggml.token_type", 8, "<Q", 2**62), "overstates.*token_type"),
        (put(b"token_embd.weight", 0, "<I", 2**31), "overstates.*token_embd"),
        (put(b"token_embd.weight", 12, "<Q", 2**58), "overstates.*token_embd"),
        (put(b"token_embd.weight", 4, "<Q", 48), "whole blocks of Q8_0"),
        (put(b"token_embd.weight", 20, "<I", 99), "token_embd.weight has the unknown type 99"),
        (put(b"token_embd.weight", 20, "<I", 24), "the GGUF type I8"),
        (put(b"token_embd.weight", 24, "<Q", 2**64 - 32), "overstates.*token_embd"),
        (put(b"llama.block_count", 4, "<I", 2**31), "num_hidden_layers"),
        (put(b"llama.block_count", 4, "<I", 3), r"lack the tensor model\.layers\.2"),
        (put(b"llama.block_count", 4, "<I", 1), r"layers\.1.*unused"),
        (put(b"llama.feed_forward_length", 4, "<I", 64), "but its header implies"),
        (put(b"general.architecture", 12, "5s", b"mamba"), "architecture 'mamba'"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(q8, tmp_path, damage, cause):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(damage(bytearray(q8.read_bytes())))
    with pytest.raises(ModelLoadError, match=cause):
        load_engine(path)


def test_a_missing_file_is_not_sought_on_the_hub():
    with pytest.raises(ModelLoadError, match="no such file"):
        Checkpoint.open("models/absent.gguf")


def test_no_page_of_the_file_stays_mapped(q8):
    engine = load_engine(q8)
    with open("/proc/self/maps") as maps:
        assert engine.weight_bytes and str(q8) not in maps.read()
