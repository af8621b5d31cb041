"""One commit of a repository on the Hugging Face hub, by way of huggingface_hub's cache."""

import logging
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

# The files that a commit is looked up by. A tokenizer or an adapter can lack the first.
_LANDMARKS = ("config.json", "tokenizer_config.json", "adapter_config.json")


class Snapshot:
    """Resolves a revision once, and takes every file from that commit.

    The hub is asked where a branch or a tag points. If it gives no answer, the cache stands in for
    it. The hub client's errors pass through, among them those of its HTTP library.

    Attributes:
        commit: The hash that the revision stands for.
        folder: The commit's folder in the cache.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision or constants.DEFAULT_REVISION
        self._listing: list[str] | None = None
        self.commit = self._resolve()
        self.folder = cached_snapshots(name) / self.commit

    @cached_property
    def is_online(self) -> bool:
        """Whether the hub answers for this repository. If not, the cache is all that there is."""
        url = hub.hf_hub_url(self._name, _LANDMARKS[0], revision=self._revision)
        try:
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError):
            return True
        except Exception as error:
            logging.getLogger("specstep").info("no answer from the hub: %r", error)
            return False
        return True

    def find(self, filename: str) -> Path | None:
        """Returns a file's path, or `None` if the commit lacks it. A failed download raises."""
        cached = hub.try_to_load_from_cache(self._name, filename, revision=self.commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        if not self.is_online or (self._listing and filename not in self._listing):
            return None
        try:
            return Path(hub.hf_hub_download(self._name, filename, revision=self.commit))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            # Some mirrors answer for a missing file as they do for a failure.
            if (listing := self.listing()) and filename not in listing:
                return None
            raise

    def listing(self) -> list[str]:
        """Names the commit's files on the hub; none if the hub does not say."""
        if self._listing is None:
            info = self._info(self.commit) if self.is_online else None
            self._listing = [file.rfilename for file in (info and info.siblings) or ()]
        return self._listing

    def _resolve(self) -> str:
        name, revision = self._name, self._revision
        for filename in _LANDMARKS:
            cached = hub.try_to_load_from_cache(name, filename, revision=revision)
            if isinstance(cached, str):
                commit = Path(cached).parent.name
                if commit == revision or not self.is_online:
                    return commit
        if (cached := self._commit_with_gguf()) and not self.is_online:
            return cached
        try:
            commit = Path(hub.hf_hub_download(name, _LANDMARKS[0], revision=revision)).parent.name
        except errors.EntryNotFoundError:
            info = self._info(revision)
            if not (info and info.sha):
                raise
            commit = info.sha
        self.is_online = True
        return commit

    def _commit_with_gguf(self) -> str | None:
        """Looks in the cache for GGUF files, whose repository may have none of the landmarks."""
        snapshots = cached_snapshots(self._name)
        for path in snapshots.glob("*/**/*.gguf"):
            commit, *inside = path.relative_to(snapshots).parts
            found = hub.try_to_load_from_cache(
                self._name, "/".join(inside), revision=self._revision
            )
            if isinstance(found, str) and Path(found) == path:
                return commit
        return None

    def _info(self, revision: str) -> hub.ModelInfo | None:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        try:
            return hub.HfApi().model_info(self._name, revision=revision, timeout=timeout)
        except Exception:  # The caller has an earlier error to raise, or can do without.
            return None


def cached_snapshots(name: str) -> Path:
    """Returns the folder in which the cache keeps a folder for each commit of a model."""
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
