"""Hub models follow the hub's own rules, against a stand-in for it on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from specstep import ModelLoadError
from specstep.models.checkpoint import Checkpoint
from support.checkpoints import tiny_checkpoint
from support.gguf_files import write_gguf

NAME, OLD, NEW = "some/model", "1" * 40, "2" * 40


class Files(BaseHTTPRequestHandler):
    """Answers `/NAME/resolve/REVISION/FILE` with the headers that huggingface_hub reads."""

    def do_GET(self):
        hub = self.server.hub
        if self.path.startswith("/api/models/") and hub.lists and not hub.is_down:
            return self.list_files(hub.folder / hub.main)
        revision, _, filename = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.main if revision == "main" else revision
        path = hub.folder / commit / filename
        data = path.read_bytes() if filename and path.is_file() else b""
        is_broken = hub.is_down or filename in hub.broken
        self.send_response(403 if is_broken else 200 if data else 404)
        if not is_broken:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
            self.send_header("X-Error-Code", "" if data else "EntryNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def list_files(self, folder):
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
        data = json.dumps({"id": NAME, "sha": folder.name, "siblings": files}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for layers, commit in enumerate((OLD, NEW), 1):
        folder = tiny_checkpoint(tmp_path / commit, num_hidden_layers=layers)
        (folder / "generation_config.json").write_text(json.dumps({"top_k": layers}))
        (folder / "chat_template.jinja").write_text(f"template {layers}")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.hub = SimpleNamespace(
            folder=tmp_path, main=OLD, is_down=False, broken=(), lists=False
        )
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.hub
        server.shutdown()


def version(revision=None):
    """Returns 1 or 2, if every file is of that commit."""
    checkpoint = Checkpoint.open(NAME, revision=revision)
    layers = checkpoint.config["num_hidden_layers"]
    assert checkpoint.generation_config == {"top_k": layers}
    assert checkpoint.tokenizer.chat_template == f"template {layers}"
    assert any(".layers.1." in name for name in checkpoint.weights) == (layers == 2)
    return layers


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_branch_is_followed_and_a_commit_is_not(hub, revision):
    assert version(revision) == 1
    hub.main = NEW
    assert (version(revision), version(OLD)) == (2, 1)


def test_the_cache_stands_in_for_a_hub_that_fails_or_is_switched_off(hub, monkeypatch):
    assert version() == 1
    hub.main, hub.is_down = NEW, True
    assert version() == 1
    hub.is_down = False
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert version() == 1


@pytest.mark.parametrize("filename", ["generation_config.json", "chat_template.jinja"])
def test_a_failed_download_is_no_missing_file(hub, filename):
    hub.broken = [filename]
    with pytest.raises(ModelLoadError, match=f"downloading {filename} failed"):
        version()
    hub.broken = []
    assert version() == 1


def test_a_tag_fetches_only_its_gguf_files_and_finds_them_again_offline(hub, monkeypatch):
    hub.main, hub.lists = "3" * 40, True
    model, folder = hub.folder / OLD, hub.folder / hub.main
    (folder / "Q4_0").mkdir(parents=True)
    write_gguf(model, folder / "tiny-Q8_0.gguf", "Q8_0")
    write_gguf(model, folder / "Q4_0" / "tiny-Q4_0.gguf", "Q4_0", split_max_tensors=8)
    with pytest.raises(ModelLoadError, match=r"after a colon.*tiny-Q8_0\.gguf"):
        Checkpoint.open(NAME)
    assert Checkpoint.open(f"{NAME}:Q4_0").stored_format == "GGUF Q4_0"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open(f"{NAME}:q4_0").files.commit == hub.main
    with pytest.raises(ModelLoadError, match=r"no GGUF file for Q8_0.*only the cache"):
        Checkpoint.open(f"{NAME}:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert Checkpoint.open(f"{NAME}:tiny-Q8_0.gguf").stored_format == "GGUF Q8_0"
