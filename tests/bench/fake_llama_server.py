"""Stands in for llama-server. Its speed follows its flags, and it logs beside its model file."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FLAGS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
MODEL = Path(FLAGS["--model"])


def log(**entry):
    with MODEL.with_name("log.jsonl").open("a") as file:
        print(json.dumps({"pid": os.getpid(), "flags": FLAGS, **entry}), file=file)


def timings(count):
    """The file holds a plain token's milliseconds. Five drafts and matches of three save some."""
    milliseconds = float(MODEL.read_text())
    drafts = {}
    if length := FLAGS.get("--spec-draft-n-max"):
        milliseconds *= 0.5 if length == "5" else 1.5
        drafts = {"draft_n": 4, "draft_n_accepted": 1}
    if "ngram-simple" in FLAGS.get("--spec-type", ""):
        milliseconds *= 0.8 if FLAGS["--spec-ngram-simple-size-n"] == "3" else 1.25
    decoding = {"predicted_n": count, "predicted_ms": (count - 1) * milliseconds}
    return {"cache_n": 0, "prompt_ms": 250, **decoding, **drafts}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"status": "ok"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        log(body=body)
        if body["n_predict"] > int(FLAGS["--ctx-size"]):
            return self.reply(400, {"error": "the context is too small"})
        slots = [{"timings": timings(body["n_predict"])} for _ in body["prompt"]]
        self.reply(200, slots if len(slots) > 1 else slots[0])

    def reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    if not MODEL.read_text().isdecimal():
        sys.exit("failed to load model")
    HTTPServer((FLAGS["--host"], int(FLAGS["--port"])), Handler).serve_forever()
