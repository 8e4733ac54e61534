"""Each card's variants of the kernels on mma.sync fit its shared memory and do not spill. No GPU is needed."""

import dataclasses
import itertools

import pytest
import torch

from attn.backends.cuda.sm80 import backward_tiles, forward_tiles
from attn.backends.cuda.sm80.forward_tiles import MmaOutline
from attn.backends.cuda.sm80.tiles import CAPABILITIES, shared_room
from attn.backends.cuda.variants import compiled_for
from attn.jit import compiler
from tests.backends.cuda.compiling import EVERYTHING, FEATURES, WIDTHS, assert_no_spills, features_of

CARDS = (75, 80, 86, 120)  # each of the others has the tiles of one of these
if EVERYTHING:
    CHOSEN = list(itertools.product(CARDS, WIDTHS, FEATURES))
else:
    CHOSEN = list(itertools.product(CARDS, [(64, 64), (128, 128), (256, 256)], ["plain"]))
    CHOSEN += itertools.product(CARDS[:3], [(128, 128)], ["packed_window", "bias", "everything"])
    CHOSEN += [(86, widths, "plain") for widths in [(40, 40), (96, 96), (160, 160), (192, 128)]]
    CHOSEN += [(86, (128, 128), name) for name in ["float16_dropout", "softcap", "alibi", "rule", "key_padding"]]

each_choice = pytest.mark.parametrize(
    ("card", "widths", "name"), CHOSEN, ids=[f"sm_{card}-{k}-{v}-{name}" for card, (k, v), name in CHOSEN]
)


def features_on(card, widths, name):
    return features_of(widths, name, **({"element": torch.float16} if card < 80 else {}))


def forward_variant(card, widths=(128, 128), name="plain", decoding_heads=None, **outline):
    features = features_on(card, widths, name)
    return forward_tiles.choose(features, card, MmaOutline(**{"out_type": features.element} | outline), decoding_heads)


def backward_variant(card, widths=(128, 128), name="plain", shared_keys=False, dbias=False):
    features = features_on(card, widths, name)
    variant = backward_tiles.choose(features, card, dbias, shared_keys)
    return variant and dataclasses.replace(variant, out_type=features.element)


@pytest.mark.slow
@each_choice
def test_forward(nvrtc, card, widths, name):
    assert_no_spills(forward_variant(card, widths, name))


@pytest.mark.slow
@each_choice
def test_backward(nvrtc, card, widths, name):
    if (variant := backward_variant(card, widths, name)) is None:
        pytest.skip("the card refuses it for want of shared memory")
    assert_no_spills(variant)


OTHERS = {
    "paged_sinks": lambda card: forward_variant(card, name="packed_window", paged=True, sinks=True),
    "long_sums": lambda card: forward_variant(card, long_sums=True),
    "splits": lambda card: forward_tiles.with_splits(forward_variant(card)),
    "decoding": lambda card: forward_tiles.with_splits(forward_variant(card, decoding_heads=4, paged=True)),
    "shared_keys": lambda card: backward_variant(card, shared_keys=True),
    "dbias": lambda card: backward_variant(card, name="bias", dbias=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS if EVERYTHING else CARDS[:3])
@pytest.mark.parametrize("name", OTHERS)
def test_other_variants(nvrtc, name, card):
    assert_no_spills(OTHERS[name](card))


@pytest.mark.slow
@pytest.mark.parametrize("card", [75, 86])
def test_hopper_can_stand_in(nvrtc, card):
    for variant in (forward_variant(card), backward_variant(card)):
        assert compiler.compile_source(variant.source()._replace(arch=compiled_for(90))).cubin


@pytest.mark.slow
@pytest.mark.parametrize("card", CAPABILITIES)
def test_every_choice_fits_shared_memory(card):
    for widths, name in itertools.product([*WIDTHS, *((width, width) for width in range(8, 257, 8))], FEATURES):
        variants = [forward_variant(card, widths, name, heads, paged=True) for heads in (None, 4)]
        backward = backward_variant(card, widths, name, shared_keys=True, dbias=name == "bias")
        assert backward is not None or card == 75, (widths, name)
        for variant in filter(None, [*variants, backward]):
            assert variant.shared_bytes <= shared_room(card, variant.resident_blocks), variant
