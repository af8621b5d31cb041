"""The prompts of the decode suite."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specstep.apps.files.input_file import InputLine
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
    """

    key: str
    task: str
    messages: list[dict[str, Any]]
    text: str

    @property
    def length(self) -> int:
        """Counts its characters."""
        return sum(len(message["content"]) for message in self.messages)


def user_message(text: Any) -> list[dict[str, Any]]:
    """Returns a conversation of one message."""
    return [{"role": "user", "content": text}]


def in_task_order(lines: Sequence[InputLine]) -> list[InputLine]:
    """Orders lines so that the tasks take turns."""
    turns: Counter[str] = Counter()
    placed = []
    for line in lines:
        turns[_task(line)] += 1
        placed.append((turns[_task(line)], line))
    return [line for _, line in sorted(placed, key=lambda pair: pair[0])]


def as_prompts(path: Path, lines: Sequence[InputLine]) -> list[Prompt]:
    """Makes prompts that any engine can take of a file's lines. A bad one raises `ValueError`."""
    prompts = []
    for line in lines:
        try:
            messages = _read_messages(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
        text = line.fields.get("prompt") or "\n\n".join(each["content"] for each in messages)
        prompts.append(Prompt(line.key, _task(line), messages, text))
    return prompts


def find_options(lines: Sequence[InputLine]) -> str | None:
    """Describes the first line that asks for more than a `Prompt` holds, if one does."""
    for line in lines:
        if line.is_batch:
            return f"line {line.number} is in OpenAI's batch format"
        if line.options:
            return f"line {line.number} sets {', '.join(map(repr, line.options))}"
    return None


def one_for_each_task(prompts: list[Prompt]) -> list[Prompt]:
    """Returns each task's first prompt, given the order of `in_task_order`."""
    return prompts[: len({prompt.task for prompt in prompts})]


def shortest(prompts: list[Prompt], count: int) -> list[Prompt]:
    """Returns short prompts of as many tasks as there are."""
    firsts = one_for_each_task(prompts)
    return sorted(prompts, key=lambda prompt: (prompt not in firsts, prompt.length))[:count]


def _task(line: InputLine) -> str:
    return str(line.metadata.get("task") or "other")


def _read_messages(line: InputLine) -> list[dict[str, Any]]:
    if line.error:
        raise ValueError(line.error)
    given, prompt = line.fields.get("messages"), line.message
    messages = read_conversation(given) if given else user_message(prompt)
    if not all(isinstance(text := each["content"], str) and text.strip() for each in messages):
        raise ValueError("its prompt or messages must be text that is not empty")
    return messages
