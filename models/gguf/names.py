"""Tells GGUF files by their names: which one a tag means, and which are parts of one model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

SUFFIX = ".gguf"

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Repositories keep these beside a model.
_COMPANIONS = re.compile(r"mmproj|imatrix|(mtp|eagle3|dflash|dspark)-")
_MAX_LISTED = 12


def is_gguf(path: Path) -> bool:
    """Says whether a file is named or begins as a GGUF file. Ollama's have no suffix."""
    if path.suffix.lower() == SUFFIX:
        return True
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def parts_of(filename: str) -> list[str]:
    """Names all parts of a split file, given any one. Another file is its own only part."""
    if not (match := _PART.search(filename)):
        return [filename]
    count = max(int(match[2]), 1)
    return [_PART.sub(f"-{n:05}-of-{match[2]}", filename) for n in range(1, count + 1)]


def models_among(filenames: Iterable[str]) -> list[str]:
    """Names one file for each model. A model that is there both whole and split counts once."""
    models: dict[str, str] = {}
    for name in sorted(filenames):
        if name.lower().endswith(SUFFIX) and not _COMPANIONS.search(PurePosixPath(name).name):
            whole = _PART.sub("", name)
            if whole not in models or name == whole:
                models[whole] = name
    return list(models.values())


def choose(filenames: Iterable[str], tag: str) -> str:
    """Finds the one model whose name has a tag such as `Q4_K_M`.

    Raises:
        ValueError: There is none, or there are several.
    """
    models = models_among(filenames)
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}[-.]", re.IGNORECASE)
    found = [name for name in models if word.search(name)]
    if len(found) > 1:
        raise ValueError(f"{tag} fits {listed(found)}; put the file's name after the colon")
    if not found:
        others = f"; it has {listed(models)}" if models else ""
        raise ValueError(f"found no GGUF file for {tag}{others}")
    return found[0]


def listed(filenames: list[str]) -> str:
    """Words a list of files for an error."""
    more = len(filenames) - _MAX_LISTED
    return ", ".join(filenames[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
