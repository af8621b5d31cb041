"""`specstep check`."""

import dataclasses
import runpy
import sys
from pkgutil import resolve_name
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from specstep.apps.cli.options import ModelFlags, SamplingFlags, read_sampling_flags
from specstep.apps.terminal import json_line, printable, write


def check(
    prompts: Annotated[list[str] | None, Argument(help="Text like your own.")] = None,
    *,
    models: ModelFlags,
    sampling: SamplingFlags,
    verifier: Annotated[
        str | None, Option(help="Audit this function instead: MODULE:NAME or FILE.py:NAME.")
    ] = None,
    samples: Annotated[int | None, Option(help="More samples see a smaller bias.")] = None,
    false_alarm_rate: Annotated[float, Option(help="The chance that exact code fails.")] = 1e-3,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Checks that speculation changes nothing for your models and options.

    The temperature is 1 unless it is given. Exits with 1 if a check fails.
    """
    from specstep.audit import audit_llm, audit_verifier
    from specstep.audit.statistics import check_false_alarm_rate

    check_false_alarm_rate(false_alarm_rate)
    options: dict[str, Any] = {"false_alarm_rate": false_alarm_rate}
    if samples is not None:
        options["samples"] = samples
    if verifier:
        report = audit_verifier(_import_function(verifier), **options)
    else:
        params = read_sampling_flags(sampling)
        if params.temperature is None:
            params = dataclasses.replace(params, temperature=1)
        if prompts:
            options["prompts"] = prompts
        with models.load() as llm:
            report = audit_llm(llm, params, **options)
    if as_json:
        write(json_line({"passed": report.passed, **dataclasses.asdict(report)}))
    else:
        write(printable(f"{report}\n"))
    if not report.passed:
        raise Exit(1)


def _import_function(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    sys.path.insert(0, "")  # As `python -m` would, so that the user's own modules are found.
    try:
        return runpy.run_path(source)[name] if source.endswith(".py") else resolve_name(reference)
    except (AttributeError, ImportError, KeyError, OSError, ValueError) as error:
        message = f"cannot find {reference!r} as MODULE:NAME or FILE.py:NAME ({error!r})"
        raise BadParameter(message, param_hint="--verifier") from None
