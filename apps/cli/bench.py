"""`specstep bench`."""

import dataclasses
import hashlib
import importlib.util
import signal
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from specstep.apps.bench.config import ENGINES, INT8, MODES, PRECISIONS, STORED, Config, Selection
from specstep.apps.cli.bench_peers import LlamaFlags, OpenVinoFlags
from specstep.apps.cli.bench_traffic import TrafficFlags
from specstep.apps.cli.options import ModelFlags
from specstep.apps.terminal import printable, say, write
from specstep.ranks.launch import launched_rank, launched_size

_QUICK_LINES = 8
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_FILE: dict[str, Any] = {"exists": True, "dir_okay": False, "resolve_path": True}

_Drafts = Annotated[list[str] | None, Option(help="A smaller model, or ngram; repeats.")]


@dataclass(frozen=True, kw_only=True)
class BenchModelFlags(ModelFlags):
    """`LLM`'s arguments, with any number of drafts."""

    draft: _Drafts = None  # type: ignore[assignment]
    enable_prefix_caching: Annotated[bool, Option(help="In the traffic suite alone.")] = True


@dataclass(frozen=True, kw_only=True)
class SelectionFlags:
    """Which measurements to take."""

    suite: Annotated[
        str | None,
        Option(
            help="Any of decode, traffic, prediction, rules, divergence, prefill, batch, "
            "worst-case, busy, prefix, trees, head, loop, ranks, pairs, server, scaling, sampler, "
            "machine and gpu, with commas. By default decode; traffic if one of its flags is "
            "given, or a line has options."
        ),
    ] = None
    engines: Annotated[str, Option(help="Those to time, with commas.")] = ",".join(ENGINES)
    modes: Annotated[str, Option(help="greedy, sampled or both.")] = ",".join(MODES)
    num_prompts: Annotated[int | None, Option(min=1, help="Tasks take turns up to this.")] = None
    with_int8: Annotated[bool, Option("--with-int8", help="Also time an int8 target.")] = False
    precisions: Annotated[
        str | None, Option(help="Any of stored, int8, int4 and the shared GGUF files' names.")
    ] = None

    def selection(self, quantization: str | None, shared: Collection[str]) -> Selection:
        """Returns the checked flags, given the names of the shared GGUF files."""
        if quantization not in (None, *PRECISIONS[1:]):
            raise BadParameter("it must be none, int8 or int4", param_hint="--quantization")
        own = [quantization or STORED]
        precisions = [*dict.fromkeys([STORED, INT8, *own] if self.with_int8 else own), *shared]
        if self.precisions is not None:
            if quantization or self.with_int8:
                raise BadParameter("--precisions excludes --quantization and --with-int8")
            precisions = _choices("--precisions", self.precisions, (*PRECISIONS, *shared))
        return Selection(
            precisions=precisions,
            modes=_choices("--modes", self.modes, MODES),
            engines=_choices("--engines", self.engines, ENGINES),
            num_prompts=self.num_prompts,
        )


def bench(
    *,
    models: BenchModelFlags,
    chosen: SelectionFlags,
    prompts: Annotated[
        Path | None, Option(help="Any file that `generate --input` takes.", **_FILE)
    ] = None,
    input_format: Annotated[str, Option(help="As in `generate`.")] = "auto",
    encoding: Annotated[str | None, Option(help="The prompts', if it is not Unicode.")] = None,
    quick: Annotated[bool, Option("--quick", help="One prompt a task, 64 new tokens.")] = False,
    max_tokens: Annotated[int | None, Option(min=2, help="New tokens; 128 by default.")] = None,
    threads: Annotated[int | None, Option(min=1, help="For every engine.")] = None,
    reuse_prefill: Annotated[
        bool, Option("--reuse-prefill", help="Prefill a prompt once, to shorten a run.")
    ] = False,
    transformers_dtypes: Annotated[str, Option(help="The fastest is used.")] = "bfloat16,float32",
    own_traffic: TrafficFlags,
    llama: LlamaFlags,
    vino: OpenVinoFlags,
    output: Annotated[Path | None, Option(help="A JSON file, saved as the run goes.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an existing output.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
    plot: Annotated[Path | None, Option(help="A picture of traffic, or else of decode.")] = None,
) -> None:
    """Times plain decoding, speculation and other engines on this machine."""
    if launched_rank():  # Each engine starts its own ranks.
        return
    if resume and (overwrite or not output):
        raise BadParameter("--resume needs --output, and excludes --overwrite")
    if output and output.resolve() in (prompts, plot and plot.resolve()):
        raise BadParameter("--output must differ from --prompts and --plot")
    arguments = dataclasses.replace(models, model=models.model or "").arguments()
    drafts = list(dict.fromkeys(arguments.pop("draft") or ()))
    peer, other_peer = llama.config(), vino.config()
    if models.adapter and peer and peer.shared:
        raise BadParameter("llama.cpp would run --gguf-shared without it", param_hint="--adapter")
    selection = chosen.selection(arguments.pop("quantization"), peer.shared if peer else ())
    dtypes = _choices(
        "--transformers-dtypes", transformers_dtypes, ("bfloat16", "float16", "float32")
    )
    del arguments["enable_prefix_caching"]
    if arguments["dtype"] == "auto":  # Results that do not name it can then be resumed.
        del arguments["dtype"]
    if launched_size() > 1 and arguments["tensor_parallel_size"] is None:
        arguments["tensor_parallel_size"] = launched_size()
    if reuse_prefill and (arguments["tensor_parallel_size"] or 1) > 1:
        raise BadParameter("it needs a single rank", param_hint="--reuse-prefill")
    if plot:
        _check_plot(plot, may_replace=resume or overwrite)

    import torch

    from specstep.apps.bench.prompts import DEFAULT_PROMPTS, as_prompts, find_options, in_task_order
    from specstep.apps.bench.results import Results
    from specstep.apps.bench.run import Run
    from specstep.apps.bench.suites.registry import measure
    from specstep.apps.files.input_file import read_input

    if threads:
        torch.set_num_threads(threads)
    path = prompts or DEFAULT_PROMPTS
    lines = in_task_order(read_input(path, input_format, encoding))
    keys = " ".join(line.key for line in lines)
    config = Config(
        llm=arguments,
        drafts=drafts,
        prompts_digest=hashlib.sha256(keys.encode()).hexdigest()[:16],
        max_tokens=max_tokens or (64 if quick else 128),
        threads=torch.get_num_threads(),
        quick=quick,
        reuses_prefill=reuse_prefill,
        transformers_dtypes=dtypes,
        llama=peer,
        openvino=other_peer,
    )
    results = Results(output, dataclasses.asdict(config), resume=resume, overwrite=overwrite)
    with _ending_on_sigterm(), closing(results):
        options = find_options(lines)
        # Other suites' results resume as they began.
        is_own = options and (results.select(suite="traffic") or not results.records)
        usual = "traffic" if own_traffic.first_given or is_own else "decode"
        suites, conversations = _suites(chosen.suite or usual, models.model, drafts), []
        has_other_flags = bool(peer or other_peer or reuse_prefill)
        _check_use(suites, own_traffic.first_given, chosen, has_other_flags, plot)
        if "traffic" in suites:
            traffic = own_traffic.traffic(
                lines[: chosen.num_prompts or (_QUICK_LINES if quick else None)],
                arguments,
                max_tokens=config.max_tokens if quick else max_tokens,
                caches_prefixes=models.enable_prefix_caching,
            )
            selection = dataclasses.replace(selection, traffic=traffic)
        if suites.keys() != {"traffic"}:
            if options and not results.records:
                raise ValueError(f"{path}, {options}, which only --suite traffic honours")
            if options:
                say(f"warning: {path}, {options}, which only the traffic suite honours")
            conversations = as_prompts(path, lines)
        with closing(Run(config, selection, conversations, results, say)) as run:
            for suite in suites:
                measure(suite, run)
        _report(results, suites, plot, title=f"{arguments['model']}, threads: {config.threads}")


def _report(results: Any, suites: Collection[str], plot: Path | None, title: str) -> None:
    from specstep.apps.bench.report import to_text
    from specstep.apps.bench.suites.registry import summarize

    summarize(results)
    results.save()
    write("".join(map(to_text, results.summary.values())))
    if plot:
        from specstep.apps.bench import plot as decode_plot
        from specstep.apps.bench import traffic_plot

        name, module = ("traffic", traffic_plot) if "traffic" in suites else ("decode", decode_plot)
        module.draw(results.summary[name], printable(title), plot)


def _suites(names: str, model: str | None, drafts: list[str]) -> dict[str, Any]:
    import torch

    from specstep.apps.bench.suites.registry import SUITES

    suites = {name: SUITES[name] for name in _choices("--suite", names, SUITES)}
    for name, suite in suites.items():
        if suite.needs == "a GPU" and not torch.cuda.is_available():
            raise BadParameter(f"the {name} suite needs a CUDA device")
        if name == "server" and not all(map(importlib.util.find_spec, ("fastapi", "httpx"))):
            raise BadParameter("the server suite needs: pip install 'specstep[serve]'")
        if "model" in suite.needs and not model:
            raise BadParameter(f"the {name} suite needs --model")
        if name == "traffic" and not drafts:
            raise BadParameter("the traffic suite needs a --draft to compare with plain decoding")
        if suite.needs == "a draft model" and drafts[:1] in ([], ["ngram"]):
            raise BadParameter(f"the {name} suite needs a model as its first --draft")
    return suites


def _check_use(
    suites: Collection[str],
    traffic_flag: str | None,
    chosen: SelectionFlags,
    has_other_flags: bool,
    plot: Path | None,
) -> None:
    """Refuses flags that none of the suites would heed."""
    if traffic_flag and "traffic" not in suites:
        raise BadParameter("it needs the traffic suite", param_hint=traffic_flag)
    if plot and not {"decode", "traffic"}.intersection(suites):
        raise BadParameter("it needs the decode or the traffic suite", param_hint="--plot")
    has_choice = (chosen.engines, chosen.modes) != (SelectionFlags.engines, SelectionFlags.modes)
    if set(suites) == {"traffic"} and (has_choice or has_other_flags):
        raise BadParameter(
            "the traffic suite runs each line with its own options, in specstep alone; "
            "leave out --engines, --modes, --reuse-prefill and the peers' flags"
        )


def _check_plot(plot: Path, *, may_replace: bool) -> None:
    for is_wrong, message in (
        (plot.suffix.lower() not in _PLOT_SUFFIXES, f"it must end in {', '.join(_PLOT_SUFFIXES)}"),
        (not plot.parent.is_dir(), f"there is no folder {plot.parent}"),
        (plot.exists() and not may_replace, f"{plot} exists; pass --overwrite to replace it"),
        (not importlib.util.find_spec("matplotlib"), "it needs: pip install 'specstep[plot]'"),
    ):
        if is_wrong:
            raise BadParameter(message, param_hint="--plot")


def _choices(flag: str, text: str, known: Collection[str]) -> list[str]:
    names = {name.strip() for name in text.split(",")}
    if unknown := names.difference(known):
        raise BadParameter(f"{min(unknown)!r} is not one of {', '.join(known)}", param_hint=flag)
    return [name for name in known if name in names]


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """Treats a request to terminate as Ctrl-C, so that the engines' processes are ended."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
