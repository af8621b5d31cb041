"""Runs the manual's examples on tiny models."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_examples(page, target, draft, blocks=slice(None)):
    """Returns the names that a page's Python blocks define."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[blocks])
    for size, folder in (("1.7B", target), ("135M", draft)):
        code = code.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", str(folder))
    names = {}
    exec(code, names)
    return names
