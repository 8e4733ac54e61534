"""Any sequence of valid and invalid calls, from any threads, gives what each call gives with an empty cache.

The calls are near neighbours: each is an earlier one with a change, mostly within the same classes of length.
"""

import concurrent.futures
import random
import re
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import attn
from attn.bias import ALiBi, BlockDiagonalMask, LocalAttentionFromBottomRightMask, LowerTriangularMask, SequenceMask
from attn.core.prepared import CACHE
from tests.harness import BACKENDS, DEVICE, GPU

DTYPE = torch.bfloat16 if GPU else torch.float32
WIDTH, PAGE = 64 if GPU else 16, 16


class Recipe(NamedTuple):
    """A call. A field that ends in `_off` is added to a size that should agree with another."""

    batch: int = 2
    queries: int = 20
    keys: int = 48
    key_batch_off: int = 0
    value_batch_off: int = 0
    value_keys_off: int = 0
    heads: tuple[int, int] = (2, 1)
    layout: str = "plain"  # of the tensor that `odd_one` names
    odd_one: str = "key"
    other_dtype: torch.dtype | None = None  # likewise
    mask: str = "none"
    mask_off: int = 0
    mask_batch_off: int = 0
    window: int = 5
    p: object = 0
    scale: object = None
    softcap: object = None
    sinks_off: int | None = None
    out: str | None = None
    output_dtype: torch.dtype | None = None
    return_lse: bool = False
    trained: bool = False


OFF = [0, 0, 1, -1]
CHOICES = {
    "batch": [2, 2, 17, 19],
    "queries": [1, 18, 20, 31],
    "keys": [33, 47, 48, 64],
    **dict.fromkeys(["key_batch_off", "value_batch_off", "value_keys_off", "mask_off", "mask_batch_off"], OFF),
    "heads": [(2, 1), (2, 2), (3, 2)],
    "layout": ["plain", "misaligned", "padded", "odd_stride", "head_major", "negated"],
    "odd_one": ["query", "key", "value"],
    "other_dtype": [None, None, torch.float16, torch.int64],
    "mask": ["none", "causal", "window", "bias", "keep", "alibi", "lengths", "packed", "pages", "flat_pages"],
    "window": [4, 5, 7],
    "p": [0, 0, 0.0, False, 0j, 1.5, "0", None],
    "scale": [None, 0.3, 1, -0.2, 0.0, float("nan"), 1j],
    "softcap": [None, None, 2.0, 3, 0.0],
    "sinks_off": [None, None, 0, 1],
    "out": [None, None, "apart", "short", "query", "expanded", "misaligned"],
    "output_dtype": [None, None, torch.float32, torch.int32],
    "return_lse": [False, True],
    "trained": [False, True],
}
# The changes that leave a key as it was, or nearly.
SUBTLE = ["batch", "queries", "keys", "window", *(name for name in CHOICES if name.endswith("_off"))]
# Each of these would compile kernels of its own.
FIXED_FOR_KERNELS = {"layout", "other_dtype", "softcap", "sinks_off", "output_dtype", "heads", "scale"}


def recipes(seed, mask, count, fixed=()):
    chance, start = random.Random(seed), Recipe(mask=mask)
    names = [name for name in (*CHOICES, *SUBTLE) if name != "mask" and name not in fixed]
    for _ in range(count // 8):
        centre = start._replace(batch=chance.choice(CHOICES["batch"][: 2 if fixed else None]))
        for index in range(8):
            name = chance.choice(names)
            changed = centre._replace(**{name: chance.choice(CHOICES[name])})
            yield from (centre, changed) if index in (0, 3) else (changed,)
            centre = changed if index < 2 and not name.endswith("_off") else centre


class Maker:
    """A recipe's arguments: the same numbers each time, at new addresses."""

    def __init__(self, recipe):
        self.recipe, self.generator = recipe, torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(DEVICE, DTYPE)

    def laid_out(self, layout, batch, rows, heads):
        if layout == "misaligned":
            return self.normal(batch * rows * heads * WIDTH + 1)[1:].view(batch, rows, heads, WIDTH)
        if layout == "head_major":
            return self.normal(batch, heads, rows, WIDTH).transpose(1, 2)
        tensor = self.normal(batch, rows, heads, WIDTH + {"padded": 16, "odd_stride": 1}.get(layout, 0))[..., :WIDTH]
        return tensor._neg_view() if layout == "negated" else tensor

    def operand(self, name, *shape):
        r = self.recipe
        tensor = self.laid_out(r.layout if name == r.odd_one else "plain", *shape)
        if name == r.odd_one and r.other_dtype:
            return tensor.to(r.other_dtype)
        return tensor.requires_grad_(r.trained)

    def mask(self):
        r = self.recipe
        sequences, keys = r.batch + r.mask_batch_off, r.keys + r.mask_off
        lengths = (keys - torch.arange(sequences)).to(DEVICE, torch.int32)
        if r.mask.endswith("pages"):
            tables = (torch.arange(sequences * 3) % 2).view(sequences, 3).to(DEVICE, torch.int32)
            return SequenceMask(
                key_lengths=lengths.clamp(max=3 * PAGE + r.mask_off), block_tables=tables, page_size=PAGE
            )
        return {
            "none": lambda: None,
            "causal": LowerTriangularMask,
            "window": lambda: LocalAttentionFromBottomRightMask(r.window, r.window - 4),
            "bias": lambda: self.normal(sequences, 1, r.queries, keys),
            "keep": lambda: self.normal(r.queries + r.mask_batch_off, keys) > 0,
            "alibi": lambda: ALiBi(self.normal(sequences, r.heads[0] + r.mask_off).float().abs()),
            "lengths": lambda: SequenceMask(key_lengths=lengths),
            "packed": lambda: BlockDiagonalMask.from_seqlens(
                [r.queries] * sequences, [keys] * sequences, device=DEVICE
            ),
        }[r.mask]()

    def arguments(self):
        r = self.recipe
        rows, columns = (r.batch, r.queries), (r.batch, r.keys)
        if r.mask == "packed":
            rows, columns = (1, r.batch * r.queries), (1, r.batch * r.keys)
        columns = {"pages": (r.keys, PAGE), "flat_pages": (1, r.keys)}.get(r.mask, columns)
        batch, keys = columns[0] + r.key_batch_off, columns[1]
        query = self.operand("query", *rows, r.heads[0])
        outs = {
            None: lambda: None,
            "apart": lambda: self.normal(*query.shape),
            "short": lambda: self.normal(*query.shape)[:, 1:],
            "query": lambda: query,
            "expanded": lambda: self.normal(*query.shape[1:]).expand(query.shape),
            "misaligned": lambda: self.laid_out("misaligned", *query.shape[:3]),
        }
        return {
            "query": query,
            "key": self.operand("key", batch, keys, r.heads[1]),
            "value": self.operand("value", max(0, batch + r.value_batch_off), keys + r.value_keys_off, r.heads[1]),
            "attn_bias": self.mask(),
            "sinks": None if r.sinks_off is None else self.normal(r.heads[0] + r.sinks_off),
            "out": outs[r.out](),
            **{name: getattr(r, name) for name in ("p", "scale", "softcap", "output_dtype", "return_lse")},
        }


def outcome(recipe, op):
    """The results and gradients, or the words of the error."""
    arguments = Maker(recipe).arguments()
    try:
        results = attn.memory_efficient_attention(**arguments, op=op)
    except ValueError as error:
        return re.sub("0x[0-9a-f]+", "an address", str(error))
    results = list(results) if recipe.return_lse else [results]
    if results[0].requires_grad:
        results += torch.autograd.grad(results[0], [arguments[name] for name in ("query", "key", "value")], results[0])
    return [each.detach() for each in results]


def check_sequence(calls, op, threads):
    with mock.patch.dict(CACHE, clear=True):
        alone = []
        for recipe in calls:
            CACHE.clear()
            alone.append(outcome(recipe, op))
        assert 0 < sum(isinstance(each, str) for each in alone) < len(calls)
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            together = list(pool.map(lambda recipe: outcome(recipe, op), calls))
    for recipe, actual, expected in zip(calls, together, alone, strict=True):
        if isinstance(actual, str) or isinstance(expected, str):
            assert actual == expected, recipe
        else:  # On a GPU, dQ is summed in no fixed order.
            tolerance = dict.fromkeys(["atol", "rtol"], 0.03 if GPU else 0)
            torch.testing.assert_close(actual, expected, **tolerance, equal_nan=True, msg=f"{recipe}\n{{}}".format)


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("mask", CHOICES["mask"])
def test_checks_and_binding(mask, threads, request):
    count = request.config.getoption("campaign") or 120
    check_sequence(list(recipes(f"{mask} {threads}", mask, count)), "reference", threads)


@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize("op", [None, "triton_tiled"] if GPU else ["triton_tiled"])
@pytest.mark.parametrize("mask", ["window", "lengths"] if GPU else ["window"])
def test_kernels(mask, op):
    """The interpreter takes one thread at a time."""
    if "triton_tiled" not in BACKENDS:
        pytest.skip("no kernel can run here")
    check_sequence(list(recipes(0, mask, 48 if GPU else 16, FIXED_FOR_KERNELS)), op, 3 if GPU else 1)
