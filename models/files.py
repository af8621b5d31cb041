"""Finds a model's files in a folder or on the Hugging Face hub."""

import codecs
import json
import os
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from specstep.core.errors import ModelLoadError

CONFIG = "config.json"


def one_line(error: BaseException) -> str:
    """Shortens another library's error to one line, for use inside one of ours."""
    return textwrap.shorten(str(error), 240) or type(error).__name__


class ModelFiles:
    """One version of a model's files. A hub file is downloaded only if the cache lacks it.

    Attributes:
        name: The hub name or folder, as given.
        folder: Where the files are; for a hub model, its snapshot in the cache.
        commit: The hub commit that every file comes from; `None` for a folder.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self.commit: str | None = None
        if self.name and os.path.isdir(self.folder):
            if revision is not None:
                raise self.error(f"it is a folder, so it has no revision {revision!r}")
            return
        if os.path.isfile(self.folder):
            raise self.error("it is a file; name the folder that holds config.json")
        if isinstance(model, os.PathLike) or self.name.startswith(("/", ".", "~")):
            raise self.error("there is no such folder")
        config = self._fetch(CONFIG, revision)
        if config is None:
            version = "" if revision is None else f" at revision {revision!r}"
            raise self.error(f"it is not a folder, and no {CONFIG} is cached or online{version}")
        self.folder, self.commit = config.parent, config.parent.name

    def error(self, reason: str) -> ModelLoadError:
        """Builds the error that says why this model cannot be loaded."""
        printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in reason)
        return ModelLoadError(f"cannot load {self.name!r}: {printable}")

    def find(self, filename: str) -> Path | None:
        """Returns the path of a file, or `None` if the model has no such file."""
        # Windows' rules know both separators, and drives.
        parts = PureWindowsPath(filename)
        if parts.anchor or ".." in parts.parts:
            raise self.error(f"it names the file {filename!r}, which is outside its folder")
        if os.path.isfile(self.folder / filename):
            return self.folder / filename
        return self._fetch(filename, self.commit) if self.commit else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """Reads a file that holds a JSON object, or returns `None` if there is no such file."""
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.error(f"{filename} is not readable JSON: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise self.error(f"{filename} does not hold a JSON object")
        return content

    @contextmanager
    def clean_folder(self) -> Iterator[Path]:
        """Gives the folder without byte order marks, which transformers does not skip."""
        marked = {path for path in self.folder.iterdir() if _has_byte_order_mark(path)}
        if not marked:
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as scratch:
            for path in self.folder.iterdir():
                twin = Path(scratch, path.name)
                if path in marked:
                    raw = path.read_bytes()
                    twin.write_bytes(raw.decode(json.detect_encoding(raw)).encode())
                else:
                    twin.symlink_to(path.resolve())
            yield Path(scratch)

    def _fetch(self, filename: str, revision: str | None) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, filename, revision=revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(self.name, filename, revision=revision))
        except errors.GatedRepoError as error:
            raise self.error("it is gated; accept its licence and set HF_TOKEN") from error
        except (
            errors.EntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        ):
            return None
        except Exception as error:  # The hub client lets its HTTP library's own errors through.
            raise self.error(f"downloading {filename} failed: {one_line(error)}") from error


def _has_byte_order_mark(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
