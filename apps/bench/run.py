"""One run: its engines, its prompts and its results."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from specstep.apps.bench.config import PLAIN, STORED, Config, Selection
from specstep.apps.bench.engines.base import Engine, EngineSpec, Work
from specstep.apps.bench.engines.own import OwnSpec
from specstep.apps.bench.figures import Record, Totals
from specstep.apps.bench.prompts import Prompt, one_for_each_task, user_message
from specstep.apps.bench.results import Results
from specstep.apps.bench.turns import in_turn
from specstep.models.files import ModelFiles
from specstep.models.heads.stored import StoredHead
from specstep.models.loaded_model import open_model

Arms: TypeAlias = Mapping[str, tuple[EngineSpec, Work]]

_UNSPOKEN = ("prompt", "turn", "figure")
_WARM_UP = Work(prompts=[[1, 2, 3]], max_tokens=3, ignore_eos=True)


@dataclass(frozen=True)
class Case:
    """One timing: the labels that it is saved under, its engine, its work and what follows it.

    If it `rehearses`, its prompts first run untimed, so that their memory has been used before.
    """

    labels: Record
    spec: EngineSpec
    work: Work
    afterwards: Callable[[], object] | None = None
    rehearses: bool = False


class Run:
    """Takes the measurements that the results lack. An engine starts when one first needs it."""

    def __init__(
        self,
        config: Config,
        selection: Selection,
        prompts: list[Prompt],
        results: Results,
        say: Callable[[str], None],
    ) -> None:
        self.config, self.selection, self.results, self.say = config, selection, results, say
        if config.quick and selection.num_prompts is None:
            prompts = one_for_each_task(prompts)
        self.prompts = prompts[: selection.num_prompts]
        self._engines: dict[EngineSpec, Engine] = {}

    def time(self, cases: Sequence[Case]) -> None:
        """Times cases in order, after ending the engines that none of them uses."""
        for count, case in enumerate(cases, 1):
            if not self.results.select(**case.labels):
                self.keep_only({each.spec for each in cases})
                self.results.add(case.labels, self._time(case, f"{count}/{len(cases)}"))
                if case.afterwards:
                    case.afterwards()

    def take_turns(
        self,
        suite: str,
        precision: str,
        case: str,
        turns: Sequence[Arms],
        *,
        rehearses: bool = False,
        **more: str,
    ) -> None:
        """Times each turn's engines, which are given by name, in an order that reverses."""
        labels = {"suite": suite, "precision": precision, "case": case, **more}
        self.time(
            [
                Case(labels | {"turn": n, "engine": name}, *arms[name], None, rehearses and not n)
                for n, arms in enumerate(turns)
                for name in in_turn(arms, n)
            ]
        )

    def plain_and_speculative(self, spec: EngineSpec, work: Work) -> dict[str, Any]:
        """Returns `Arms` that do the work plainly, and with the draft if there is one."""
        arms = {PLAIN: (spec, dataclasses.replace(work, speculates=False))}
        return arms | ({"specstep speculative": (spec, work)} if self.config.drafts else {})

    def alone(self, labels: Record, measure: Callable[[], Any]) -> None:
        """Saves what `measure` returns, which runs in this process with every engine ended."""
        self.close()
        self.results.once(labels, measure)

    def ask(self, labels: Record, spec: OwnSpec, function: Callable[..., Any], *args: Any) -> Any:
        """Saves and returns `function(engine, *args)`, which runs in specstep's process."""

        def measure() -> Any:
            self.say(_describe(labels))
            return self.call(spec, function, *args)

        return self.results.once(labels, measure)

    def call(self, spec: OwnSpec, function: Callable[..., Any], *args: Any) -> Any:
        """Like `ask`, but saves nothing."""
        self.keep_only({spec})
        worker: Any = self._engine(spec, {})
        return worker.call(function, *args)

    def own(self, precision: str, **changes: Any) -> OwnSpec:
        """Describes specstep with the first draft, and with changes to `LLM`'s arguments."""
        arguments = self.config.llm | {
            "draft": next(iter(self.config.drafts), None),
            "quantization": None if precision == STORED else precision,
            "enable_prefix_caching": False,
        }
        if gguf := self.config.shared_ggufs.get(precision):
            arguments |= {"model": gguf, "quantization": None, "revision": None}
        return OwnSpec(tuple((arguments | changes).items()))

    def is_whole_model(self, draft: str) -> bool:
        """Says whether a draft is neither a head nor `ngram`."""
        revision = self.config.llm["draft_revision"]
        return draft not in ("ngram", "mtp") and not StoredHead.find(ModelFiles(draft, revision))

    def encode(self, prompt: Prompt | str) -> list[int]:
        """Returns a prompt's tokens, through the chat template if the model has one."""
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(prompt if isinstance(prompt, str) else prompt.text)
        messages = user_message(prompt) if isinstance(prompt, str) else prompt.messages
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    @cached_property
    def tokenizer(self) -> Any:
        """The target's, which makes the prompts for every engine."""
        llm = self.config.llm
        options = {name: llm[name] for name in ("tokenizer", "revision", "trust_remote_code")}
        tokenizer = open_model(llm["model"], **options).tokenizer
        if tokenizer is None:
            raise ValueError(f"{llm['model']} has no tokenizer")
        return tokenizer

    def keep_only(self, specs: Collection[EngineSpec]) -> None:
        """Ends all other engines."""
        for spec in [spec for spec in self._engines if spec not in specs]:
            self._engines.pop(spec).close()

    def close(self) -> None:
        """Ends every engine."""
        self.keep_only(())

    def _engine(self, spec: EngineSpec, labels: Record) -> Engine:
        if spec not in self._engines:
            self.say(f"Loading {labels.get('engine', 'specstep')}")
            self._engines[spec] = spec.start(self.config.threads)
            self._engines[spec].run(_WARM_UP)
        return self._engines[spec]

    def _time(self, case: Case, place: str) -> Record:
        engine = self._engine(case.spec, case.labels)
        if case.rehearses:
            engine.run(dataclasses.replace(case.work, max_tokens=_WARM_UP.max_tokens))
        timing = dataclasses.asdict(engine.run(case.work))
        figures = f"first token in {timing['first_token_seconds']:.2f} s"
        if speed := Totals([timing]).decode_speed:
            before = f"{figures}, then " if timing["first_token_seconds"] else ""
            figures = f"{before}{speed:.1f} tokens/s"
        self.say(f"[{place}] {_describe(case.labels)}: {figures}")
        return timing


def _describe(labels: Record) -> str:
    return ", ".join(str(value) for name, value in labels.items() if name not in _UNSPOKEN)
