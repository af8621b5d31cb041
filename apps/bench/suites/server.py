"""The server against the library, structured output, start-up, and a run under load."""

import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from specstep import GuidedDecodingParams
from specstep.apps.bench.checkpoints import write_tiny_pair
from specstep.apps.bench.config import STORED
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.engines.own import OwnSpec
from specstep.apps.bench.engines.server import ServerSpec
from specstep.apps.bench.run import Arms, Run
from specstep.apps.bench.suites.server_load import run_load
from specstep.apps.bench.turns import medians, seconds

# Fixed, so that the server and the library do the same work.
_DRAFT_LEN = 3
_CACHE_TOKENS = 4096
_TOPICS = ("rain", "tides", "bread", "magnets", "sleep", "rust", "echoes", "seasons")
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_HOBBIES = {"type": "array", "items": _TEXT, "maxItems": 3}
_GENRE = {"enum": ["novel", "poetry", "history"]}
_PERSON = {"name": _TEXT, "age": _NUMBER, "city": _TEXT, "occupation": _TEXT, "hobbies": _HOBBIES}
_BOOK = {"title": _TEXT, "author": _TEXT, "year": _NUMBER, "genre": _GENRE, "summary": _TEXT}
_SCHEMA_TASKS = {"Invent a person, in JSON.": _PERSON, "Describe a famous book in JSON.": _BOOK}


def measure(run: Run) -> None:
    """Has the models in memory twice, with `LLM`'s defaults. The load run uses tiny ones."""
    model, draft = run.config.llm["model"], run.config.drafts[0]
    library = OwnSpec((("model", model), ("draft", draft), ("kv_cache_tokens", _CACHE_TOKENS)))
    server, max_tokens = _server(model, draft), run.config.max_tokens // 2 + 1
    for clients in (1, len(_TOPICS)):
        prompts = [run.encode(f"Explain {topic} to a child.") for topic in _TOPICS[:clients]]
        options = {"draft_len": _DRAFT_LEN}
        work = Work(prompts, max_tokens, ignore_eos=True, streams=False, options=options)
        arms: Arms = {"library": (library, work), "server": (server, work)}
        case = f"{clients} at once"
        run.take_turns("server", STORED, case, [arms] * 2, rehearses=True, figure="throughput")

    turns = []
    for task, properties in _SCHEMA_TASKS.items():
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        guide = GuidedDecodingParams(json=schema | {"additionalProperties": False})
        work = Work([run.encode(task)], 2 * max_tokens, options={"guided_decoding": guide})
        turns.append(run.plain_and_speculative(library, work))
    run.take_turns("server", STORED, "JSON schemas", turns)
    run.alone({"suite": "server", "case": "start-up"}, _time_help)
    run.alone({"suite": "server", "case": "load"}, partial(_load_on_tiny_models, run))


def _server(model: object, draft: object, *flags: object) -> ServerSpec:
    return ServerSpec(
        ("--model", model, "--draft", draft, "--kv-cache-tokens", _CACHE_TOKENS, *flags)
    )


def _time_help() -> dict[str, float]:
    command = [sys.executable, "-m", "specstep", "--help"]
    show_help = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return medians({"specstep --help, s": partial(seconds, show_help)}, 5)


def _load_on_tiny_models(run: Run) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        spec = _server(*write_tiny_pair(Path(folder)), "--draft-len", _DRAFT_LEN)
        with closing(spec.start(run.config.threads)) as server:
            return run_load(server, 200 if run.config.quick else 2000, 64)
