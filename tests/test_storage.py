"""What can be stored opens in every release, and the rest refuses. `tests/bias/test_storage.py` has the biases."""

import copy
import dataclasses
import io
import pickle
import re
from pathlib import Path

import pytest
import torch

import attn
from attn import QuantizedKV
from attn.cache import OutOfPages, PagedKVCache, Quantization, Rope, TreeAttnMetadata

# `torch.save(storable(), STORED)` by the first release. Never regenerate it: users have such files too.
STORED = Path(__file__).with_name("stored-0.1.pt")
TOKENS = (torch.arange(48.0).view(1, 3, 2, 8) - 16) / 4


def blank_cache():
    formats = {"key_format": Quantization("int8", per="layer"), "value_format": Quantization("fp8_e4m3", per="head")}
    return PagedKVCache(layers=1, kv_heads=2, head_dim=8, pages=2, **formats)


def storable():
    cache, halves = blank_cache(), torch.tensor([0.5, -1.0], dtype=torch.float16)
    cache.calibrate(0, TOKENS, -TOKENS)
    return {
        "int8": QuantizedKV.quantize(TOKENS, "int8", per="layer", groups=2),
        "fp8_e4m3": QuantizedKV.quantize(TOKENS, "fp8_e4m3", per="head"),
        "int4": QuantizedKV.quantize(TOKENS, "int4", groups=2),
        "int4 words": QuantizedKV.from_int4_words(torch.tensor([[halves.view(torch.int32).item(), 0x76543210]]).int()),
        "rope": Rope(torch.tensor([1.0, 0.125]), interleaved=True, first_feature=2, magnitude=1.5),
        "quantization": Quantization("int8", per="head", groups=2),
        "tree": TreeAttnMetadata.from_tree_choices([(0,), (1,), (0, 0)]),
        "state_dict": cache.state_dict(),
        "explanation": attn.Explanation("cpu", "reference", None, {"split_k": ("needs a GPU",)}, {}),
        "gradients": attn.AttentionGradients(*TOKENS[0]),
        "out of pages": OutOfPages(3, 1),
    }


def assert_same(loaded, fresh):
    assert type(loaded) is type(fresh)
    if isinstance(fresh, torch.Tensor):
        assert loaded.dtype == fresh.dtype
        torch.testing.assert_close(loaded.double(), fresh.double(), rtol=1e-6, atol=0)
    elif dataclasses.is_dataclass(fresh) or isinstance(fresh, Exception):
        assert_same({name: getattr(loaded, name) for name in vars(fresh)}, vars(fresh))
    elif isinstance(fresh, dict):
        assert_same(sorted(loaded.items()), sorted(fresh.items()))
    elif isinstance(fresh, list | tuple):
        for pair in zip(loaded, fresh, strict=True):
            assert_same(*pair)
    else:
        assert loaded == fresh


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def test_what_the_first_release_stored_still_loads():
    loaded = torch.load(STORED, weights_only=True)
    assert_same(loaded, storable())
    assert loaded["int4 words"].dequantize().tolist() == [[code * 0.5 - 1 for code in range(8)]]
    blank_cache().load_state_dict(loaded["state_dict"])


def test_round_trips_name_only_public_modules():
    things = storable()
    assert_same(torch.load(saved(things), weights_only=True), things)
    assert_same(pickle.loads(pickle.dumps(things)), things)
    assert set(re.findall(rb"c(attn[\w.]*)\n", pickle.dumps(things, protocol=2))) == {b"attn", b"attn.cache"}


def test_every_public_class_is_stored_or_refuses():
    public = [getattr(module, name) for module in (attn, attn.cache) for name in module.__all__]
    covered = {type(thing) for thing in (*storable().values(), *(thing for thing, _ in unstorable()))}
    assert {each for each in public if isinstance(each, type)} <= covered


def unstorable():
    cache = blank_cache()
    operands = attn.QuantizedOperands.quantize(*torch.ones(3, 1, 4, 1, 64), precision="fp8")
    return (cache, r"state_dict\(\)"), (cache.reserve({}), "view of its cache"), (operands, "quantize again")


@pytest.mark.parametrize("store", [pickle.dumps, saved], ids=["pickle", "torch.save"])
def test_the_rest_refuse_and_say_what_to_do(store):
    for thing, advice in unstorable():
        with pytest.raises(TypeError, match=f"{type(thing).__name__} cannot be pickled.*{advice}"):
            store({"inside": thing})
        assert type(copy.copy(thing)) is type(copy.deepcopy(thing)) is type(thing)
