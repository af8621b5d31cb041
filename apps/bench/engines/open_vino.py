"""OpenVINO GenAI, under an interpreter of its own, since its exporter pins other packages."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.worker import Piped

# Importing OpenVINO reports to Intel unless one of these is set; older releases heed only `CI`.
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}


@dataclass(frozen=True, kw_only=True)
class OpenVinoSpec:
    """One pipeline. A work's `options` set the length of its drafts.

    Attributes:
        python: An interpreter that has `openvino_genai`.
        model: The folder of the exported target.
        draft: That of the draft, which then drafts for every work.
        properties: The CPU plugin's, as a JSON object.
    """

    python: str
    model: str
    draft: str | None = None
    properties: str = "{}"

    def start(self, threads: int) -> "OpenVino":
        """See `EngineSpec.start`."""
        return OpenVino(self, threads)


class OpenVino(Piped):
    """An `Engine`. Its times are the pipeline's own."""

    def __init__(self, spec: OpenVinoSpec, threads: int) -> None:
        command = [spec.python, str(Path(__file__).with_name("open_vino_child.py"))]
        properties = {"INFERENCE_NUM_THREADS": threads} | json.loads(spec.properties)
        greeting = spec.model, spec.draft, properties
        super().__init__("OpenVINO", command, threads, greeting, _NO_TELEMETRY)

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        return Timing(**self.exchange(dataclasses.asdict(work)), peak_bytes=self.peak_bytes())
