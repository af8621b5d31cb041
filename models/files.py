"""Finds a model's files in a folder or on the Hugging Face hub."""

import codecs
import json
import os
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from specstep.core.errors import ModelLoadError
from specstep.models import refusals
from specstep.models.gguf import names as gguf_names

if TYPE_CHECKING:
    from specstep.models.hub import Snapshot

CONFIG = "config.json"


def one_line(error: BaseException) -> str:
    """Shortens another library's error to one line, for use inside one of ours."""
    return textwrap.shorten(str(error), 240) or type(error).__name__


class ModelFiles:
    """One version of a model's files. Those of a hub model all come from one commit.

    Attributes:
        name: The hub name or folder, as given.
        folder: Where the files are; for a hub model, its snapshot in the cache.
        commit: The hub commit that every file comes from; `None` for a folder.
        gguf: The name of the GGUF file within the folder, if the model is one.
    """

    gguf: str | None = None

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self.commit: str | None = None
        self._snapshot: Snapshot | None = None
        # llama.cpp names one of a repository's files as `repository:Q4_K_M`.
        place, colon, tag = self.name.rpartition(":")
        if not (colon and tag) or os.path.exists(self.folder):
            place, tag = self.name, ""
        self.folder = Path(os.path.expanduser(place))
        if place and os.path.exists(self.folder):
            self._open_local(revision)
        elif isinstance(model, os.PathLike) or _looks_local(place):
            raise self.error(f"there is no such {'file' if _names_gguf(place) else 'folder'}")
        else:
            self._snapshot = self._open_snapshot(place, revision)
            self.folder, self.commit = self._snapshot.folder, self._snapshot.commit
        if tag:
            self._choose_gguf(tag)

    @property
    def config_name(self) -> str:
        """What an error calls the place that describes the model."""
        return "its header" if self.gguf else CONFIG

    @property
    def is_cache_only(self) -> bool:
        """Whether this is a hub model for which the hub cannot be asked."""
        return self._snapshot is not None and not self._snapshot.is_online

    def names(self) -> list[str]:
        """Lists the files, to explain what was found in place of those that were wanted."""
        on_hub = self._snapshot.listing() if self._snapshot else []
        # Repositories keep the parts of a large GGUF file in a folder of their own.
        paths = [*self.folder.glob("*"), *self.folder.glob(f"*/*{gguf_names.SUFFIX}")]
        return on_hub or [path.relative_to(self.folder).as_posix() for path in paths]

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
        try:
            return self._snapshot.find(filename) if self._snapshot else None
        except Exception as error:  # The hub client lets its HTTP library's own errors through.
            raise self._download_error(filename, error) from error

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

    def _open_local(self, revision: str | None) -> None:
        is_folder = self.folder.is_dir()
        if revision is not None:
            kind = "folder" if is_folder else "file"
            raise self.error(f"it is a {kind}, so it has no revision {revision!r}")
        if is_folder:
            return
        try:
            is_gguf = self.folder.is_file() and gguf_names.is_gguf(self.folder)
        except OSError as error:
            raise self.error(f"it cannot be read: {one_line(error)}") from error
        if not is_gguf:
            reason = refusals.for_files([self.folder.name])
            raise self.error(reason or "it is a file; name the folder that holds config.json")
        self.folder, self.gguf = self.folder.parent, self.folder.name

    def _choose_gguf(self, tag: str) -> None:
        if self.gguf:
            raise self.error(f"it is one file, so it has no version {tag!r}")
        try:
            self.gguf = tag if _names_gguf(tag) else gguf_names.choose(self.names(), tag)
        except ValueError as error:
            where = " (the hub cannot be reached, so only the cache was searched)"
            raise self.error(f"{error}{where * self.is_cache_only}") from None

    def _open_snapshot(self, repository: str, revision: str | None) -> "Snapshot":
        from huggingface_hub import errors

        from specstep.models.hub import Snapshot

        version = "" if revision is None else f" at revision {revision!r}"
        absent = f"it is not a folder, and no {CONFIG} is cached or online{version}"
        try:
            return Snapshot(repository, revision)
        except errors.HFValidationError as error:
            raise self.error(refusals.for_files([self.name]) or absent) from error
        except errors.GatedRepoError as error:
            raise self._download_error(CONFIG, error) from error
        except (
            errors.RemoteEntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
        ) as error:
            raise self.error(absent) from error
        except Exception as error:
            cause = one_line(error.__cause__ or error)
            reason = f"it is not a folder or cached{version}, and asking the hub failed: {cause}"
            raise self.error(reason) from error

    def _download_error(self, filename: str, error: Exception) -> ModelLoadError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return self.error("it is gated; accept its licence and set HF_TOKEN")
        return self.error(f"downloading {filename} failed: {one_line(error.__cause__ or error)}")


def _names_gguf(name: str) -> bool:
    return name.lower().endswith(gguf_names.SUFFIX)


def _looks_local(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.endswith(gguf_names.SUFFIX)


def _has_byte_order_mark(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
