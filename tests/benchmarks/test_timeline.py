import json

import torch

from attn.backends.cuda.timeline import Span
from benchmarks import timeline


def test_a_trace_and_a_picture_are_written(monkeypatch, tmp_path):
    spans = [Span(4, "multiply", 0, 1500), Span(4, "wait", 1500, 1600), Span(8, "softmax", 100, 700)]
    monkeypatch.setattr(timeline, "record", lambda *_: spans)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    timeline.main(["forward", "--cycles", "0", "2000", "--out", str(tmp_path / "trace.json")])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["tid"], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        (4, "multiply", 0, 1.5),
        (4, "wait", 1.5, 0.1),
        (8, "softmax", 0.1, 0.6),
    ]
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")
