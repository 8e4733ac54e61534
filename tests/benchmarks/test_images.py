import pytest

from benchmarks.check import WrongResult
from benchmarks.images import IMAGES, ImagesLine
from benchmarks.records import Options

transformers = pytest.importorskip("transformers")

LINE = ImagesLine("tiny", 400, image_side=2, window=16, device="cpu")


def test_the_prompt_has_padding_and_separate_images():
    inputs = LINE.inputs(40)
    assert inputs["attention_mask"][0, 0] == 0 and inputs["attention_mask"][inputs["token_type_ids"] == 1].all()
    assert (inputs["token_type_ids"].diff() == 1).sum() == IMAGES


def test_a_line_checks_and_weighs_a_forward_pass():
    peak, growth = LINE.measure(Options())
    assert (peak.unit, growth.unit) == ("bytes", "x")
    assert peak.ours.kernel == "reference" and peak.ours.value > 0 and growth.ours.value > 1


def test_a_lost_mask_gets_no_figure(monkeypatch):
    model = LINE.model()
    monkeypatch.setattr(ImagesLine, "model", lambda self: model)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "attn", lambda **_: None)
    with pytest.raises(WrongResult, match="the logits"):
        list(LINE.measure(Options()))
