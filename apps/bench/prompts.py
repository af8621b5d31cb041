"""The prompts of the decode suite."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specstep.apps.files.input_file import InputLine, read_input
from specstep.from_json import read_conversation

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    """A conversation.

    Attributes:
        key: Stands for its line's content.
        task: The kind of text that it asks for.
        messages: What a model with a chat template is sent.
        text: What any other is sent.
        ignored: Says which options its line has, if any. Every engine is timed without them.
    """

    key: str
    task: str
    messages: list[dict[str, Any]]
    text: str
    ignored: str | None = None

    @property
    def length(self) -> int:
        """Counts its characters."""
        return sum(len(message["content"]) for message in self.messages)


def user_message(text: Any) -> list[dict[str, Any]]:
    """Returns a conversation of one message."""
    return [{"role": "user", "content": text}]


def read_prompts(
    path: Path, encoding: str | None = None, input_format: str = "auto"
) -> list[Prompt]:
    """Reads a file, and orders it so that the tasks take turns. A bad line raises `ValueError`."""
    turns: Counter[str] = Counter()
    placed = []
    for line in read_input(path, input_format, encoding):
        try:
            messages = _read_messages(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
        task = str(line.metadata.get("task") or "other")
        turns[task] += 1
        text = line.fields.get("prompt") or "\n\n".join(each["content"] for each in messages)
        names = ", ".join(map(repr, line.options))
        ignored = f"{path}, line {line.number} sets {names}" if names else None
        placed.append((turns[task], Prompt(line.key, task, messages, text, ignored)))
    return [prompt for _, prompt in sorted(placed, key=lambda pair: pair[0])]


def one_for_each_task(prompts: list[Prompt]) -> list[Prompt]:
    """Returns each task's first prompt, given the order of `read_prompts`."""
    return prompts[: len({prompt.task for prompt in prompts})]


def shortest(prompts: list[Prompt], count: int) -> list[Prompt]:
    """Returns short prompts of as many tasks as there are."""
    firsts = one_for_each_task(prompts)
    return sorted(prompts, key=lambda prompt: (prompt not in firsts, prompt.length))[:count]


def _read_messages(line: InputLine) -> list[dict[str, Any]]:
    if line.error:
        raise ValueError(line.error)
    given, prompt = line.fields.get("messages"), line.message
    messages = read_conversation(given) if given else user_message(prompt)
    if not all(isinstance(text := each["content"], str) and text.strip() for each in messages):
        raise ValueError("its prompt or messages must be text that is not empty")
    return messages
