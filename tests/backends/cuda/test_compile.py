"""Hopper's variants that the rules choose compile without spilling or serialising. No GPU is needed."""

import dataclasses
import itertools

import pytest
import torch

from attn.backends.cuda import backward_tiles, forward_tiles
from attn.backends.cuda.codings import Coding
from attn.backends.cuda.turns import Turns
from attn.backends.cuda.variants import SHARED_LIMIT, Bias, Features
from attn.jit import compiler
from tests.backends.cuda.compiling import EVERYTHING, FEATURES, PACKED, WIDTHS, assert_no_spills, features_of
from tests.backends.descriptors import garbled_products

if EVERYTHING:
    CHOSEN = list(itertools.product(WIDTHS, FEATURES))
else:
    CHOSEN = [(widths, "plain") for widths in WIDTHS[1:] if widths not in ((80, 80), (192, 192), (256, 24), (200, 200))]
    CHOSEN += [((128, 128), name) for name in list(FEATURES)[1:] if name != "all_tiles"]
    CHOSEN += [((64, 64), "packed_window"), *(((256, 256), name) for name in ("packed_window", "softcap", "bias"))]

LONG = forward_tiles.Shape(queries=8192, keys=8192, heads=64, banded=False, multiprocessors=132)
SHORT = forward_tiles.Shape(queries=197, keys=197, heads=12, banded=True, multiprocessors=132)

each_choice = pytest.mark.parametrize(("widths", "name"), CHOSEN, ids=[f"{k}-{v}-{name}" for (k, v), name in CHOSEN])


def forward_variant(features, shape=LONG, out_type=None, sinks=False, page_size=0, long_sums=False):
    groups = forward_tiles.groups_for(features, shape)
    return forward_tiles.choose(features, groups, out_type or features.element, sinks, page_size, long_sums)


def gathering_variant(width, *codings):
    features = Features(head_dim=width, value_dim=width, **PACKED)
    return forward_tiles.choose(features, 2, features.element, False, 1, False, codings)


def assert_clean(variant):
    assert variant.shared_bytes <= SHARED_LIMIT
    cubin, log = assert_no_spills(variant)
    assert "C75" not in log, log  # ptxas's notes of serialised wgmma and of ignored register counts
    assert not (EVERYTHING and garbled_products(cubin))


@pytest.mark.slow
@each_choice
def test_forward(nvrtc, widths, name):
    for variant in {forward_variant(features_of(widths, name), shape) for shape in (LONG, SHORT)}:
        assert_clean(variant)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES if EVERYTHING else ["everything"])
@pytest.mark.parametrize("width", [264, 384, 512] if EVERYTHING else [384])
def test_clustered_forward(nvrtc, width, name):
    assert_clean(forward_variant(features_of((width, width), name)))


@pytest.mark.slow
@each_choice
def test_backward(nvrtc, widths, name):
    features = features_of(widths, name)
    can_round = backward_tiles.choose(features, features.element, False).can_round
    every = [Turns(False, False), Turns(True, False), Turns(True, True)][: 1 if features.listed else 2 + can_round]
    for turns in every if EVERYTHING or (name == "plain" and widths[0] % 64 == 0) else every[-1:]:
        assert_clean(backward_tiles.choose(features, features.element, False, False, *turns))


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        forward_variant(Features(**PACKED), page_size=16, sinks=True),
        forward_variant(Features(), out_type=torch.float32),
        forward_variant(Features(), long_sums=True),
        forward_tiles.choose(Features(head_dim=64, value_dim=64), 3, torch.bfloat16, False, 0, False, few_keys=True),
        forward_variant(Features(head_dim=512, value_dim=512)),
        forward_variant(Features(head_dim=512, value_dim=512, left_bound=True, **PACKED), page_size=16),
        backward_tiles.choose(Features(), torch.float32, shared_keys=True, ordered=True, rounds=True),
        backward_tiles.choose(
            Features(bias=Bias.TILED_BIAS), torch.bfloat16, False, dbias=True, ordered=True, rounds=True
        ),
        forward_tiles.with_splits(forward_variant(Features(**PACKED), page_size=16)),
        gathering_variant(128, Coding(torch.bfloat16), Coding(torch.bfloat16)),
        gathering_variant(128, Coding(torch.int8, 1), Coding(torch.float8_e4m3fn)),
        gathering_variant(128, Coding(torch.float8_e4m3fn), Coding(torch.float8_e4m3fn)),
        gathering_variant(256, Coding(torch.float8_e4m3fn), Coding(torch.float8_e4m3fn)),
        dataclasses.replace(gathering_variant(128, Coding(torch.int8, 1), Coding(torch.float8_e4m3fn)), copied=True),
    ],
    ids=[
        "paged_sinks",
        "float32_output",
        "long_sums",
        "few_keys",
        "head_dim_512",
        "head_dim_512_paged",
        "shared_keys",
        "dbias",
        "splits",
        "gathered_pages",
        "gathered_codes",
        "gathered_fp8",
        "gathered_codes_256",
        "copied_codes",
    ],
)
def test_other_variants(nvrtc, variant):
    assert_clean(variant)


def test_every_choice_fits_shared_memory():
    for head_dim, value_dim, name in itertools.product(range(8, 513, 8), range(8, 513, 8), FEATURES):
        if head_dim <= 256 < value_dim:
            continue  # goes a half at a time
        features = features_of((head_dim, value_dim), name)
        variants = [forward_variant(features, shape) for shape in (LONG, SHORT)]
        if head_dim <= 256:
            variants.append(backward_tiles.choose(features, features.element, shared_keys=False))
        assert all(variant.shared_bytes <= SHARED_LIMIT for variant in variants), features


@pytest.mark.slow
def test_the_timeline_is_absent_unless_asked_for(nvrtc):
    variant = forward_variant(Features(head_dim=64, value_dim=64))
    source = variant.source()
    empty = "#pragma once\nenum { WAIT, LOAD, MULTIPLY, SOFTMAX, GRADIENT, STORE };"
    empty += "struct Timeline { u32* marks; DEV void mark(int) {} };"
    without = source._replace(files={**source.files, "sm90/timeline.cuh": empty})
    plain = compiler.compile_source(source).cubin
    assert len(plain) == len(compiler.compile_source(without).cubin)
    assert len(plain) < len(compiler.compile_source(dataclasses.replace(variant, timeline=64).source()).cubin)


@pytest.mark.parametrize("name", ["plain", "packed_window"])
@pytest.mark.parametrize(("width", "count"), [(64, 2), (128, 1), (256, 1)])
def test_lengths_share_variants(width, count, name):
    features = features_of((width, width), name)
    shapes = (LONG._replace(queries=length, keys=length) for length in range(1, 9000, 37))
    assert len({forward_variant(features, shape) for shape in shapes}) == count
