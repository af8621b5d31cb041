import shutil

import pytest

from support.checkpoints import perturbed_checkpoint, table_checkpoint, tiny_checkpoint
from support.heads import table_head
from support.pairs import write_pair


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of checkpoints. The bare one has no tokenizer, so its ranks start sooner."""
    folder = tmp_path_factory.mktemp("ranks")
    write_pair(folder)
    # Like the small SmolLM2 models, it has head counts that neither 2 nor 4 ranks divide.
    odd = {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}
    perturbed_checkpoint(tiny_checkpoint(folder / "odd", **odd), folder / "odd-draft", 0.05)
    tiny_checkpoint(folder / "experts", "qwen3_moe")
    for path in (folder / "experts").glob("tokenizer*"):
        path.unlink()
    tie = table_checkpoint(folder / "tie", [0, 0, 0, 0, 1, 1])
    table_head(folder / "tie-head", tie, [0, 0, 0, 0, 1, 0.5])
    shutil.copytree(folder / "target", folder / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    return folder
