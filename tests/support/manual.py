"""Runs the manual's examples on tiny models."""

import re
import shlex
from pathlib import Path

from support.cli import specstep

ROOT = Path(__file__).parents[2]


def run_examples(page, target, draft, blocks=slice(None), changes=()):
    """Returns the names that a page's Python blocks define. A change is `(old, new)`."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[blocks])
    for size, folder in (("1.7B", target), ("135M", draft)):
        code = code.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", str(folder))
    for old, new in changes:
        code = code.replace(old, new)
    names = {}
    exec(code, names)
    return names


def run_commands(page, heading, target, draft):
    """Runs the first shell block under a heading in the current folder, and returns the last run.

    The block may write files with `cat > NAME <<'END'`, and call `specstep`.
    """
    section = (ROOT / page).read_text().partition(f" {heading}\n")[2]
    script = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    document = re.compile(r"cat > (\S+) <<'END'\n(.*?)END\n", re.S)
    for name, content in document.findall(script):
        Path(name).write_text(content)
    models = {
        f"HuggingFaceTB/SmolLM2-{n}-Instruct": f for n, f in (("1.7B", target), ("135M", draft))
    }
    for command in filter(None, document.sub("", script).replace("\\\n", "").splitlines()):
        program, *words = shlex.split(command)
        run = specstep(*(models.get(word, word) for word in words))
        assert program == "specstep" and run.status == 0, run.err
    return run
