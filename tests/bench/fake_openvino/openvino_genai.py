"""Stands in for OpenVINO GenAI 2026.4. Its speed follows its settings, and it logs in the model.

As there, the time to the first token is in microseconds and the steps' times in milliseconds.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

SchedulerConfig = SimpleNamespace


def draft_model(path, device, **properties):
    return path


class GenerationConfig:
    def __init__(self, json_path=None, **fields):
        if json_path:
            fields = {"stop_token_ids": {json.loads(json_path.read_text())["eos_token_id"]}}
        vars(self).update({"num_assistant_tokens": 0} | fields)


class ContinuousBatchingPipeline:
    def __init__(self, models_path, scheduler_config, device, properties):
        if "UNKNOWN" in properties:
            raise RuntimeError("Unsupported property UNKNOWN by CPU plugin.")
        self.log, self.properties = Path(models_path, "log.jsonl"), properties

    def generate(self, input_ids, generation_config):
        config, drafts = generation_config[0], "draft_model" in self.properties
        entry = {"pid": os.getpid(), "opted_out": os.environ.get("OPENVINO_TELEMETRY_OPTOUT")}
        with self.log.open("a") as file:
            print(json.dumps(entry | self.properties | vars(config), default=list), file=file)
        # float32 is the faster without a draft, and the slower with one. Five drafts are best.
        milliseconds = 100 if ("INFERENCE_PRECISION_HINT" in self.properties) != drafts else 200
        milliseconds *= 0.5 if config.num_assistant_tokens == 5 else 1
        times = [7000 + milliseconds * step for step in range(config.max_new_tokens)]
        raw = SimpleNamespace(m_times_to_first_token=[500_000], m_new_token_times=times)
        counts = SimpleNamespace(get_num_draft_tokens=lambda: 4, get_num_accepted_tokens=lambda: 1)
        result = SimpleNamespace(
            m_generation_ids=[[0] * config.max_new_tokens],
            perf_metrics=SimpleNamespace(raw_metrics=raw),
            extended_perf_metrics=counts if drafts else None,
        )
        return [result] * len(input_ids)
