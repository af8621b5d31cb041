"""A model's text is tokenised as its own `tokenizer.json` says."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from specstep.models.files import ModelFiles
from specstep.models.tokenizer import load_tokenizer
from support.checkpoints import tiny_checkpoint
from support.quantised import edit_json


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2TokenizerFast"])
def test_its_way_of_splitting_words_is_kept_whatever_the_class(tmp_path, kind):
    tiny_checkpoint(tmp_path)
    own = Tokenizer(models.BPE({"a": 0, "1": 1, "Ġ": 2, "ĠĠ": 3}, [("Ġ", "Ġ")]))
    splits = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    own.pre_tokenizer, own.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    own.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    assert (
        load_tokenizer(ModelFiles(tmp_path)).encode("a  1") == own.encode("a  1").ids == [0, 3, 1]
    )
