"""The decode suite's figures."""

from collections.abc import Iterator, Set
from statistics import harmonic_mean

from specstep.apps.bench.config import PLAIN
from specstep.apps.bench.figures import Record, Row, Tables, Totals, group, ratio
from specstep.apps.bench.peers import LLAMA_DRAFT, LLAMA_PLAIN, OPENVINO_PLAIN
from specstep.apps.bench.suites.decode import PASS_ROWS, SPECULATIVE

SPEEDS = "Decode speed, tokens/s"
SUBSETS = "Equal prompts: decode speed, where engines ran different ones"
LIMITS = "specstep against the machine's limit"
MEMORY = "Peak memory without Python and torch, against llama.cpp's"

_GB = 1e9
# Each comparison: its name, then the starts of our engines' names and of the others'.
_COMPARISONS = (
    ("plain / llama.cpp plain", PLAIN, LLAMA_PLAIN),
    ("speculation / plain", SPECULATIVE, PLAIN),
    ("speculation / transformers' best", SPECULATIVE, "transformers"),
    ("speculation / llama.cpp's best", SPECULATIVE, "llama.cpp"),
    ("plain / OpenVINO plain", PLAIN, OPENVINO_PLAIN),
    ("speculation / OpenVINO's best", SPECULATIVE, "OpenVINO"),
)


def summarize(records: list[Record]) -> Tables:
    """Returns the tables for whatever has been measured."""
    kinds = group(records, "kind")
    timings = kinds.get("timing", [])
    tables = {
        "Machine": [_machine(kinds["machine"])],
        SPEEDS: list(_speeds(timings)),
        SUBSETS: list(_subsets(timings)),
        "Speculation": list(_speculation(timings)),
        "Prefill and memory": list(_prefill(timings)),
        LIMITS: list(_limits(records, kinds["machine"])),
        "Ratios, each on the prompts that both engines ran": list(_ratios(timings)),
        "Which draft to use": list(_best_drafts(timings)),
    }
    return tables | ({MEMORY: rows} if (rows := list(_memory(timings))) else {})


def rates(readings: list[Row]) -> Row:
    """Gives the mean and the range of the machine's readings."""
    row = {name: readings[0][name] for name in ("arch", "cpus", "threads")}
    for name, title in (("bytes_a_second", "read GB/s"), ("flops", "float32 GFLOP/s")):
        values = [reading[name] / _GB for reading in readings]
        row[title] = harmonic_mean(values)
        row[f"least {title}"], row[f"most {title}"] = min(values), max(values)
    return row


def _machine(records: list[Record]) -> Row:
    return rates([record["value"] for record in records])


def _engines(timings: list[Record]) -> Iterator[tuple[Row, list[Record]]]:
    for (precision, mode), part in group(timings, "precision", "mode").items():
        for engine, records in group(part, "engine").items():
            yield {"precision": precision, "mode": mode, "engine": engine}, records


def _speeds(timings: list[Record]) -> Iterator[Row]:
    for row, records in _engines(timings):
        row |= {"prompts": len(records), "overall": Totals.of(records).decode_speed}
        for task, own in group(records, "task").items():
            row[f"{task} (task)" if task in row else task] = Totals.of(own).decode_speed
        yield row


def _subsets(timings: list[Record]) -> Iterator[Row]:
    """For each set of prompts that an engine ran, gives every engine that ran at least those."""
    for (precision, mode), part in group(timings, "precision", "mode").items():
        engines = group(part, "engine")
        sets = {_prompts(records): name for name, records in engines.items()}
        if len(sets) == 1:
            continue
        for prompts in sorted(sets, key=len, reverse=True):
            row = {"precision": precision, "mode": mode, "prompts of": sets[prompts]}
            for name, records in engines.items():
                if prompts <= _prompts(records):
                    speed = _speed_on(prompts, records)
                    yield row | {"engine": name, "prompts": len(prompts), "overall": speed}


def _prompts(records: list[Record]) -> frozenset[str]:
    return frozenset(record["prompt"] for record in records)


def _speed_on(prompts: Set[str], records: list[Record]) -> float | None:
    return Totals.of(record for record in records if record["prompt"] in prompts).decode_speed


def _speculation(timings: list[Record]) -> Iterator[Row]:
    for row, records in _engines(timings):
        totals = Totals.of(records)
        inside = ratio(totals["native_seconds"] or None, totals["decode_seconds"])
        yield row | {
            "acceptance": totals.acceptance,
            "tokens a step": totals.tokens_a_step,
            "share outside kernels": inside and 1 - inside,
        }


def _prefill(timings: list[Record]) -> Iterator[Row]:
    for (precision, engine), records in group(timings, "precision", "engine").items():
        prefills = [record for record in records if not record["value"]["cached_tokens"]]
        cold = Totals.of(prefills)
        yield {
            "precision": precision,
            "engine": engine,
            "prefills": len(prefills),
            "mean prompt": ratio(cold["prompt_tokens"], len(prefills)),
            "prefill tokens/s": cold.prefill_speed,
            "first token, s": cold.first_token_seconds,
            "peak GB": Totals.of(records).most("peak_bytes") / _GB,
        }


def _memory(timings: list[Record]) -> Iterator[Row]:
    """Pairs processes that hold the same models. Plain decoding runs in the draft's, if any."""
    for precision, part in group(timings, "precision").items():
        engines = {name: Totals.of(records) for name, records in group(part, "engine").items()}
        drafts = [name for name in engines if name.startswith(SPECULATIVE)]
        against = LLAMA_DRAFT if drafts else LLAMA_PLAIN
        for name in drafts or [PLAIN]:
            if {name, against} <= engines.keys() and (base := engines[name].most("base_bytes")):
                ours = (engines[name].most("peak_bytes") - base) / _GB
                theirs = engines[against].most("peak_bytes") / _GB
                row = {"precision": precision, "engine": name, "GB": ours, "against": against}
                yield row | {"its GB": theirs, "ratio": ratio(ours, theirs)}


def _limits(records: list[Record], readings: list[Record]) -> Iterator[Row]:
    labelled = (record for record in records if "precision" in record)
    for precision, own in group(labelled, "precision").items():
        kinds = group(own, "kind")
        if "weights" not in kinds:
            continue
        weights = kinds["weights"][0]["value"]
        timings = group(kinds["timing"], "engine")[PLAIN]
        plain = Totals.of(timings)
        read = sum(_bytes_read(record["value"], weights["target_bytes"]) for record in timings)
        bandwidth = _machine(kinds.get("machine", readings))["read GB/s"] * _GB
        limit = bandwidth / weights["target_bytes"]
        passes = kinds["passes"][0]["value"] if "passes" in kinds else {}
        one, several = (passes.get(str(rows)) for rows in PASS_ROWS)
        yield {
            "precision": precision,
            "kernels": weights["kernels"],
            "limit, tokens/s": limit,
            "plain / limit": ratio(plain.decode_speed, limit),
            "with the cache's reads": ratio(read / bandwidth, plain["decode_seconds"]),
            f"pass of {PASS_ROWS[1]} rows / 1": ratio(several, one),
            "weights GB": weights["weight_bytes"] / _GB,
            "cache in use GB": plain.most("cache_bytes") / _GB,
        }


def _bytes_read(timing: Record, weight_bytes: int) -> float:
    """Counts what plain decoding read: at each step the weights, and the cache as it then was."""
    length = timing["prompt_tokens"] + timing["new_tokens"]
    mean_cache = timing["cache_bytes"] * (length - timing["new_tokens"] / 2) / length
    return timing["decode_tokens"] * (weight_bytes + mean_cache)


def _ratios(timings: list[Record]) -> Iterator[Row]:
    for (precision, mode), part in group(timings, "precision", "mode").items():
        engines = group(part, "engine")
        for name, ours, theirs in _COMPARISONS:
            forms = {form: records for form, records in engines.items() if form.startswith(theirs)}
            for engine in (engine for engine in engines if forms and engine.startswith(ours)):
                for note, form in _opponents(forms):
                    shared = _prompts(engines[engine]) & _prompts(forms[form])
                    row = {"precision": precision, "mode": mode, "measure": name + note}
                    row |= {"engine": engine, "against": form, "prompts": len(shared)}
                    yield row | {"ratio": _paired(engines[engine], forms[form])}


def _opponents(forms: dict[str, list[Record]]) -> Iterator[tuple[str, str]]:
    """Yields a peer's fastest form on the prompts that all of them ran, after a note.

    If that form ran fewer prompts than others, the fastest of those follows.
    """
    shared = frozenset.intersection(*map(_prompts, forms.values()))
    ranked = sorted(forms, key=lambda form: -(_speed_on(shared, forms[form]) or 0))
    yield "", ranked[0]
    if (fullest := max(ranked, key=lambda form: len(forms[form]))) != ranked[0]:
        yield " of those that ran the most prompts", fullest


def _paired(ours: list[Record], theirs: list[Record]) -> float | None:
    """Returns the ratio of two engines' speeds on the work that both did."""
    sides = [group(records, "mode", "prompt") for records in (ours, theirs)]
    common = [key for key in sides[0] if key in sides[1]]
    return ratio(*(Totals.of(side[key][0] for key in common).decode_speed for side in sides))


def _best_drafts(timings: list[Record]) -> Iterator[Row]:
    for precision, part in group(timings, "precision").items():
        engines = group(part, "engine")
        drafts = [name for name in engines if name.startswith(SPECULATIVE)]
        if len(drafts) < 2:
            continue
        base = engines.get(PLAIN, engines[drafts[0]])
        gains = {name: _paired(engines[name], base) or 0.0 for name in drafts}
        best, second = sorted(drafts, key=lambda name: -gains[name])[:2]
        pays = PLAIN not in engines or gains[best] > 1
        yield {
            "precision": precision,
            "use": best.removeprefix(SPECULATIVE) if pays else "no draft",
            "best / next best": ratio(gains[best], gains[second]),
            "best / plain": gains[best] if PLAIN in engines else None,
        }
