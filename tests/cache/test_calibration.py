import io

import pytest
import torch

from attn.cache import PagedKVCache, Quantization

# What version 1 means. Files hold it: add a version beside this one, and never edit it.
VERSION_1 = {
    "version": 1,
    "layers": 2,
    "kv_heads": 2,
    "key.head_dim": 4,
    "key.format": "int8",
    "key.per": "layer",
    "key.groups": 1,
    "key.scale": torch.tensor([[[2.0]], [[0.25]]]),
    "value.head_dim": 4,
    "value.format": "fp8_e4m3",
    "value.per": "head",
    "value.groups": 1,
    "value.scale": torch.tensor([[[0.5], [1.0]], [[0.0625], [0.125]]]),
}


def blank(**changes):
    formats = {"key_format": Quantization("int8", per="layer"), "value_format": Quantization("fp8_e4m3", per="head")}
    return PagedKVCache(**{"layers": 2, "kv_heads": 2, "head_dim": 4, "pages": 2} | formats | changes)


def calibrated():
    cache, sample = blank(), torch.tensor([[[0.1, -0.5, 0, 0], [0, 0, 1, 0]]])
    for layer, size in ((0, 1), (0, 0.5), (1, 0.01), (1, 0.125)):
        cache.calibrate(layer, sample * 127 * size, sample * 224 * size, headroom=2)
    return cache


def assert_same(state, expected):
    assert list(state) == list(expected)
    for entry, value in expected.items():
        assert torch.equal(state[entry], value) if torch.is_tensor(value) else state[entry] == value, entry


def test_calibration_keeps_the_widest_range_and_saves_as_version_1():
    file = io.BytesIO()
    torch.save(calibrated().state_dict(), file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True), VERSION_1)


def test_version_1_loads_in_place_and_saturates():
    cache = blank(pages=5, page_size=1)
    keys, _ = cache[1]
    cache.load_state_dict(VERSION_1)
    assert keys.scale.item() == 0.25

    sequence, token = cache.allocate(), torch.tensor([1.0, -3.0, 1e6, -torch.inf]).expand(1, 1, 2, 4)
    cache.append(1, token, token, cache.reserve({sequence: 1}))
    keys, values = cache.gather(1, sequence)
    assert keys[0].tolist() == [[1, -3, 31.75, -31.75]] * 2
    assert values[0].tolist() == [[1, -3, 28, -28], [1, -3, 56, -56]]


def test_a_layer_takes_no_tokens_until_it_is_calibrated():
    cache, token = blank(), torch.zeros(1, 1, 2, 4)
    cache.calibrate(0, token, token)
    copy = blank()
    copy.load_state_dict(cache.state_dict())
    step = copy.reserve({copy.allocate(): 1})
    copy.append(0, token, token, step)
    with pytest.raises(RuntimeError, match="layer 1 has no key scales yet"):
        copy.append(1, token, token, step)


def test_scales_cannot_change_under_tokens():
    cache, token = calibrated(), torch.full((1, 2, 4), 1e4)
    cache.reserve({cache.allocate(): 1})
    for change in (lambda: cache.calibrate(0, token, token), lambda: cache.load_state_dict(VERSION_1)):
        with pytest.raises(RuntimeError, match="free their sequences first"):
            change()
    assert_same(cache.state_dict(), VERSION_1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.full((1, 2, 4), torch.nan), "value holds NaN or infinity in layer 1"),
        (torch.ones(1, 4, 2), r"\[..., 2, 4\], not torch.float32 \[1, 4, 2\]"),
        (torch.ones(0, 2, 4), "one or more"),
        (None, "value must be a tensor"),
    ],
)
def test_a_bad_sample_changes_nothing(value, message):
    cache = calibrated()
    with pytest.raises(ValueError, match=message):
        cache.calibrate(1, torch.full((1, 2, 4), 1e4), value)
    assert_same(cache.state_dict(), VERSION_1)


def without(entry):
    return {name: value for name, value in VERSION_1.items() if name != entry}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("scales.pt", "not str"),
        (without("version"), "no 'version'"),
        (VERSION_1 | {"version": 3}, "has version 3, and this release of attn reads versions 1 and 2"),
        (blank(kv_heads=[2, 1]).state_dict(), "its layers differ in heads and formats, and this one's agree"),
        (VERSION_1 | {"version": torch.ones(2)}, "has version tensor"),
        (without("value.scale"), "incomplete: it has no 'value.scale'"),
        (VERSION_1 | {"extra": 1}, r"entries that this cache does not: \['extra'\]"),
        (VERSION_1 | {"value.scale": [1.0]}, "damaged: 'value.scale' must be .* not list"),
        (VERSION_1 | {"value.scale": torch.ones(2, 2)}, r"\[2, 2, 1\], not torch.float32 \[2, 2\]"),
        (VERSION_1 | {"value.scale": torch.ones(2, 2, 1).half()}, "not torch.float16"),
        (VERSION_1 | {"value.scale": torch.full((2, 2, 1), torch.nan)}, "holds nan in layer 0"),
        (VERSION_1 | {"value.scale": torch.tensor([1.0, 1, 1, -2]).view(2, 2, 1)}, "holds -2.0 in layer 1"),
        (blank(layers=3).state_dict(), "another cache: its 'layers' is 3, and this one's 2"),
        (blank(value_format=None).state_dict(), "its 'value.format' is None, and this one's 'fp8_e4m3'"),
        (blank(key_format="int8").state_dict(), "its 'key.per' is 'token'"),
    ],
)
def test_bad_state_changes_nothing(state, message):
    cache = blank()
    with pytest.raises(ValueError, match=message):
        cache.load_state_dict(state)
    assert_same(cache.state_dict(), blank().state_dict())
    assert not cache[0][0].scale.any()
