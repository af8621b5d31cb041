"""The flags of `specstep bench` for other engines."""

import json
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from specstep.apps.bench.config import INT8, PRECISIONS, STORED, LlamaConfig, OpenVinoConfig

_DRAFT_SWEEP = ["3,0", "5,0.3", "8,0.4", "8,0.6"]
_NGRAM_SWEEP = ["2,4", "3,7"]
_OPENVINO_DRAFT_SWEEP = [3, 5, 7]
# Where the processor has bfloat16, OpenVINO computes in it by default, which is not always faster.
_OPENVINO_PROPERTY_SWEEP = ["{}", '{"INFERENCE_PRECISION_HINT": "f32"}']
_FILE: dict[str, Any] = {"exists": True, "dir_okay": False, "resolve_path": True}
_FOLDER: dict[str, Any] = {"exists": True, "file_okay": False, "resolve_path": True}


@dataclass(frozen=True, kw_only=True)
class LlamaFlags:
    """The llama.cpp peer."""

    llama_server: Annotated[str | None, Option(help="The path of llama-server.")] = None
    gguf: Annotated[
        list[Path] | None, Option(help="Its 16-bit target; of several, the fastest.", **_FILE)
    ] = None
    gguf_int8: Annotated[list[Path] | None, Option(help="Its Q8_0 target.", **_FILE)] = None
    # A link keeps its name, since in the hub's cache only the link ends in .gguf.
    gguf_shared: Annotated[
        list[Path] | None,
        Option(help="A target that specstep runs too; repeats.", exists=True, dir_okay=False),
    ] = None
    gguf_draft: Annotated[Path | None, Option(help="Its draft.", **_FILE)] = None
    llama_draft: Annotated[
        list[str] | None, Option(help="LENGTH,P_MIN to try, in place of the sweep; repeats.")
    ] = None
    llama_int8_draft: Annotated[list[str] | None, Option(help="The same for Q8_0.")] = None
    llama_shared_draft: Annotated[list[str] | None, Option(help="And for shared files.")] = None
    llama_ngram: Annotated[list[str] | None, Option(help="MATCH,LENGTH to try; repeats.")] = None
    llama_flags: Annotated[str, Option(help="More flags for llama-server, as one string.")] = ""

    def config(self) -> LlamaConfig | None:
        """Returns the checked flags, or `None` if they name no peer."""
        if not (self.gguf or self.gguf_int8 or self.gguf_shared):
            if any(vars(self).values()):
                raise BadParameter("llama.cpp needs --gguf, --gguf-int8 or --gguf-shared")
            return None
        server = _program("--llama-server", self.llama_server or "llama-server")
        shared = {path.name: [str(path.absolute())] for path in self.gguf_shared or ()}
        if len(shared.keys() - PRECISIONS) < len(self.gguf_shared or ()):
            raise BadParameter("each file needs a name of its own", param_hint="--gguf-shared")
        stored = self.llama_draft or _DRAFT_SWEEP
        drafts = {
            STORED: _pairs("--llama-draft", stored, float),
            INT8: _pairs("--llama-int8-draft", self.llama_int8_draft or stored, float),
        }
        for_shared = _pairs("--llama-shared-draft", self.llama_shared_draft or stored, float)
        ggufs = {STORED: [*map(str, self.gguf or ())], INT8: [*map(str, self.gguf_int8 or ())]}
        return LlamaConfig(
            server=server,
            ggufs=ggufs | shared,
            draft_gguf=str(self.gguf_draft) if self.gguf_draft else None,
            draft_settings=drafts | dict.fromkeys(shared, for_shared),
            ngram_settings=_pairs("--llama-ngram", self.llama_ngram or _NGRAM_SWEEP, int),
            flags=shlex.split(self.llama_flags),
        )


@dataclass(frozen=True, kw_only=True)
class OpenVinoFlags:
    """The OpenVINO GenAI peer."""

    openvino_python: Annotated[str | None, Option(help="One that has openvino-genai.")] = None
    openvino: Annotated[Path | None, Option(help="Its exported 16-bit target.", **_FOLDER)] = None
    openvino_int8: Annotated[Path | None, Option(help="Its int8 target.", **_FOLDER)] = None
    openvino_draft: Annotated[Path | None, Option(help="Its draft.", **_FOLDER)] = None
    openvino_draft_len: Annotated[
        list[int] | None, Option(min=1, help="A length to try, in place of the sweep; repeats.")
    ] = None
    openvino_properties: Annotated[
        list[str] | None, Option(help="The same for its CPU's properties, as a JSON object.")
    ] = None

    def config(self) -> OpenVinoConfig | None:
        """Returns the checked flags, or `None` if they name no peer."""
        if not any(vars(self).values()):
            return None
        if not (self.openvino_python and (self.openvino or self.openvino_int8)):
            raise BadParameter(
                "OpenVINO needs --openvino-python, and --openvino or --openvino-int8"
            )
        folders = {STORED: self.openvino, INT8: self.openvino_int8}
        for folder in filter(None, (*folders.values(), self.openvino_draft)):
            if not (folder / "openvino_model.xml").is_file():
                raise BadParameter(f"{folder} has no openvino_model.xml; export the model first")
        return OpenVinoConfig(
            python=_program("--openvino-python", self.openvino_python),
            models={precision: str(folder) for precision, folder in folders.items() if folder},
            draft=str(self.openvino_draft) if self.openvino_draft else None,
            draft_lengths=self.openvino_draft_len or _OPENVINO_DRAFT_SWEEP,
            properties=[*map(_properties, self.openvino_properties or _OPENVINO_PROPERTY_SWEEP)],
        )


def _program(flag: str, name: str) -> str:
    """Follows no link, which would lead out of a virtual environment."""
    if not (path := shutil.which(name)):
        raise BadParameter(f"{name} is not a program that can be run", param_hint=flag)
    return str(Path(path).absolute())


def _pairs(flag: str, texts: list[str], second: Callable[[str], Any]) -> list[tuple[int, Any]]:
    try:
        return [(int(a), second(b)) for a, _, b in (text.partition(",") for text in texts)]
    except ValueError:
        raise BadParameter("it must be two numbers with a comma", param_hint=flag) from None


def _properties(text: str) -> str:
    try:
        return json.dumps({**json.loads(text)})
    except (ValueError, TypeError):
        raise BadParameter("it must be a JSON object", param_hint="--openvino-properties") from None
