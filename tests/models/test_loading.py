"""Opening checkpoints, and saying clearly why one cannot be loaded."""

import json
import shutil
import subprocess
import sys

import huggingface_hub.constants
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from specstep.core.errors import ModelLoadError
from specstep.models import memory
from specstep.models.checkpoint import Checkpoint
from specstep.models.loading import EngineOptions, load_checkpoint, random_engine
from specstep.ops.select import select_backend
from support.checkpoints import EOS_ID, perturbed_checkpoint, tiny_checkpoint
from support.native import fresh_logits

WEIGHTS = "model.safetensors"


@pytest.fixture
def model(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


def load(model, **options):
    return load_checkpoint(Checkpoint.open(model), EngineOptions(backend="native", **options))


def assert_refused(model, message, **options):
    with pytest.raises(ModelLoadError, match=message) as caught:
        load(model, **options)
    assert str(caught.value).isprintable()


def change_config(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def index_weights(model, filename):
    (model / WEIGHTS).rename(model.parent / WEIGHTS)
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"any": filename}}))


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """A hub cache in which `some/model` has the revisions `main` and `old`, and no network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for layers, revision in enumerate(["old", "main"], start=1):
        commit = str(layers) * 40
        tiny_checkpoint(repository / "snapshots" / commit, num_hidden_layers=layers)
        (repository / "refs" / revision).write_text(commit)


@pytest.mark.parametrize(("revision", "layers"), [(None, 2), ("old", 1), ("1" * 40, 1)])
def test_cached_revisions_load_offline(offline_hub, revision, layers):
    checkpoint = Checkpoint.open("some/model", revision=revision)
    assert len(load_checkpoint(checkpoint).decoder.caches) == layers
    assert (checkpoint.tokenizer.encode("A"), checkpoint.generation_config) == ([65], {})


@pytest.mark.parametrize("name", ["some/other", "not a\nname", "a/b/c", "", "./nowhere", "\0"])
def test_an_unknown_model_is_named(offline_hub, name):
    assert_refused(name, "folder")


def test_an_unknown_revision_is_named(offline_hub, model):
    for name in ("some/model", model):
        with pytest.raises(ModelLoadError, match="revision 'new'"):
            Checkpoint.open(name, revision="new")


@pytest.mark.parametrize(
    ("filename", "damage", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", lambda data: data[:-5], "config.json is not readable JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("tokenizer.json", lambda data: data[:100], "cannot load its tokenizer"),
        ("tokenizer_config.json", lambda data: b"", "tokenizer_config.json"),
        (WEIGHTS, None, "found no model.safetensors"),
        (WEIGHTS, lambda data: data[:-100], "truncated or damaged"),
        (WEIGHTS, lambda data: b"", "model.safetensors"),
        (WEIGHTS, lambda data: b"version https://git-lfs", "truncated or damaged"),
    ],
)
def test_a_missing_or_damaged_file_is_named(model, filename, damage, message):
    path = model / filename
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(model, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 97}, r"gate_proj.weight has the shape \[96, 64\].*\[97, 64\]"),
        ({"vocab_size": 100}, "embed_tokens.weight has the shape"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"attention_bias": True}, "lack the tensor .*q_proj.bias"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_attention_heads": 2**30}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "divisor of 4"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"type": "longrope"}}, "not support the rotary scaling 'longrope'"),
        ({"partial_rotary_factor": 0.5}, "not support a partial rotary"),
        ({"hidden_act": "gelu"}, "not support the activation 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "stored quantised.*no quant_method"),
        ({"model_type": "gpt2"}, "not support the model type 'gpt2'"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(model, changes, message):
    change_config(model, **changes)
    assert_refused(model, message)


def test_integer_weights_are_refused(model):
    tensors = {name: value.to(torch.int8) for name, value in load_file(model / WEIGHTS).items()}
    save_file(tensors, model / WEIGHTS)
    assert_refused(model, "stored as torch.int8")


def test_pickled_weights_are_never_read(model):
    (model / WEIGHTS).rename(model / "pytorch_model.bin")
    assert_refused(model, "weights are pickled")


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        (f"../{WEIGHTS}", "outside its folder"),
        (f"..\\{WEIGHTS}", "outside its folder"),
        ("{parent}/" + WEIGHTS, "outside its folder"),
        ("second\n.safetensors", "is missing"),
        (7, "no weight_map"),
    ],
)
def test_an_index_must_name_files_in_its_folder(model, filename, message):
    index_weights(model, filename if filename == 7 else filename.format(parent=model.parent))
    assert_refused(model, message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_reads_like_clean_json(model, encoding):
    expected = Checkpoint.open(model).fingerprint
    for path in model.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    checkpoint = Checkpoint.open(model)
    assert (checkpoint.fingerprint, checkpoint.tokenizer.encode("é")) == (expected, [195, 169])


def test_a_folder_without_a_tokenizer_runs_on_token_ids(model):
    change_config(model, eos_token_id=3)
    for path in model.glob("tokenizer*"):
        path.unlink()
    checkpoint = Checkpoint.open(model)
    assert (checkpoint.tokenizer, checkpoint.eos_token_ids) == (None, (3,))
    assert fresh_logits(load_checkpoint(checkpoint), [1, 2]).shape == (2, 258)


def test_every_eos_id_is_collected(model):
    change_config(model, eos_token_id=5)
    (model / "generation_config.json").write_text('{"eos_token_id": [7, 5, 9999]}')
    assert Checkpoint.open(model).eos_token_ids == (7, 5, EOS_ID)


def test_the_fingerprint_follows_the_model_and_not_its_place(model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    tuned = perturbed_checkpoint(model, tmp_path / "tuned", 1e-4)
    stretched = tiny_checkpoint(tmp_path / "stretched", rope_theta=5.0)
    original, *others = (Checkpoint.open(p).fingerprint for p in (model, moved, tuned, stretched))
    assert [other == original for other in others] == [True, False, False]


def test_the_context_limit_is_the_least_of_the_models_the_options_and_the_caches(model):
    assert load(model).max_seq_len == 2048
    assert load(model, max_seq_len=100).max_seq_len == 100
    assert load(model, max_seq_len=100, kv_cache_tokens=40).max_seq_len == 48
    assert load(model, max_seq_len=32, max_batch_size=3).cache_tokens == 96
    assert_refused(model, "max_seq_len is 2049.*2048", max_seq_len=2049)


def test_progress_runs_from_nothing_to_everything(model):
    calls = []
    load(model, progress=lambda done, total: calls.append((done, total)))
    assert calls == [(0, 3), (1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    "options", [{"quantization": "int3"}, {"page_size": 0}, {"max_seq_len": 1.5}, {"backend": "x"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EngineOptions(**options)


def test_too_little_memory_says_what_to_change(model, monkeypatch):
    assert_refused(model, "lower kv_cache_tokens", kv_cache_tokens=10**15)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 200_000)
    assert_refused(model, "cannot load .*model.: the weights need .*int8")
    assert load(model, quantization="int8").cache_tokens == 272
    assert_refused(model, "no memory .* for a KV cache", quantization="int8", page_size=512)

    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")

    monkeypatch.setattr(type(select_backend(torch.device("cpu"))), "pack", run_out)
    assert_refused(model, "too little memory for the weights.*smaller", quantization="int8")


def test_an_unused_cache_takes_no_memory(model):
    load(model, kv_cache_tokens=16)
    before = psutil.Process().memory_info().rss
    engine = load(model, kv_cache_tokens=2**19)  # 256 MiB
    fresh_logits(engine, [1, 2, 3])
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.parametrize(
    ("entry", "folder", "files"),
    [
        ("0::/jobs/mine", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/mine",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_tightest_container_limit_counts(tmp_path, entry, folder, files):
    (tmp_path / "membership").write_text(f"2:cpu:/other\n{entry}\n")
    assert memory.cgroup_room(tmp_path, tmp_path / "membership") is None
    for name, limit in [("", "max"), ("jobs", 1000), ("jobs/mine", 5000)]:
        group = tmp_path / folder / name
        group.mkdir(exist_ok=True)
        (group / files[0]).write_text(f"{limit}\n")
        (group / files[1]).write_text("400\n")
        (group / "memory.stat").write_text(f"anon 300\n{files[2]} 100\n")
    assert memory.cgroup_room(tmp_path, tmp_path / "membership") == 700


def test_random_weights_depend_only_on_their_seed(model):
    config = Checkpoint.open(model).config
    first, again, other = (fresh_logits(random_engine(config, seed=s), [1, 2]) for s in (0, 0, 1))
    assert first.isfinite().all() and first.equal(again) and not first.equal(other)


def test_loading_imports_neither_transformers_nor_the_hub_client_until_needed():
    code = (
        "import sys, specstep.models.loading\n"
        "assert not {'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
