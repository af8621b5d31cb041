"""An option that is added to `SamplingParams` reaches every front end by itself."""

import json
import subprocess
import sys

import pytest

WITH_A_NEW_OPTION = """
import importlib.util, json, sys

spec = importlib.util.find_spec("specstep.core.sampling_params")
line = '    boldness: float | None = option("How bold.", low=0, high=9)\\n'
source = spec.loader.get_source(spec.name).replace("    max_tokens: ", line + "    max_tokens: ", 1)
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
exec(source, vars(module))
seen = {"imported": sorted({"pydantic", "typer", "torch"} & sys.modules.keys())}

import typer
from pathlib import Path
from specstep.apps.cli import main
from specstep.apps.cli.options import SamplingFlags, expand_groups, read_sampling_flags
from specstep.apps.files.input_file import read_input
from specstep.apps.files.line_options import params_from_json
from specstep.apps.server.errors import ApiError
from specstep.apps.server.protocol import ChatBody, CompletionBody

def command(sampling: SamplingFlags):
    seen["flag"] = read_sampling_flags(sampling).boldness

app = typer.Typer()
app.command()(expand_groups(command))
app(["--boldness", "1.5"], standalone_mode=False)

lines = b'{"prompt": "a", "boldness": 2.5}\\n{"prompt": "a", "boldnes": 2.5}'
good, slip = read_input(Path("in.jsonl"), data=lines)
seen["file"] = params_from_json(module.SamplingParams(), good.options).boldness
seen["slip"] = slip.error

seen["server"] = CompletionBody.read({"prompt": "a", "boldness": 3.5}).options["boldness"]
seen["schema"] = ChatBody.model_json_schema()["properties"]["boldness"]
try:
    CompletionBody.read({"prompt": "a", "boldness": 10})
except ApiError as error:
    seen["refusal"] = [error.status, error.param]
print(json.dumps(seen | {"doc": module.SamplingParams.__doc__}))
sys.argv[1:] = ["generate", "--help"]
main()
"""


def test_a_plain_option_reaches_the_flags_the_server_and_the_files():
    pytest.importorskip("fastapi")
    run = subprocess.run([sys.executable, "-c", WITH_A_NEW_OPTION], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report, usage = run.stdout.split("\n", 1)
    seen = json.loads(report)
    assert (seen["flag"], seen["file"], seen["server"]) == (1.5, 2.5, 3.5)
    assert "--boldness" in usage and "How bold." in usage and "boldness: How bold." in seen["doc"]
    assert "did you mean 'boldness'" in seen["slip"]
    assert seen["schema"]["description"] == "How bold."
    assert seen["schema"]["anyOf"][0] == {"type": "number", "minimum": 0, "maximum": 9}
    assert seen["refusal"] == [400, "boldness"]
    assert seen["imported"] == []
