"""Hypothesis strategies for cases."""

import torch
from hypothesis import strategies as st

from tests.harness.case import CACHES, LAYOUTS, STRIDES, Case

_TILE_EDGES = [edge + step for edge in (16, 32, 64, 128, 256, 512) for step in (-1, 0, 1)]


def lengths(shortest, longest):
    edges = [length for length in _TILE_EDGES if length <= longest] or [longest]
    return st.integers(shortest, min(longest, 5)) | st.integers(shortest, longest) | st.sampled_from(edges)


def _sometimes(strategy, otherwise=None):
    return st.integers(0, 3).flatmap(lambda roll: strategy if roll == 3 else st.just(otherwise))


@st.composite
def resized(draw, case, longest):
    """`case` with other lengths, windows and values: what changes from call to call without a new kernel."""
    count = draw(st.integers(1, 4 if case.packed else 2))

    def each(strategy):
        return draw(st.tuples(*[strategy] * count))

    def side(present):
        return present if present in (None, 0) else draw(lengths(1, longest))

    queries = each(lengths(0, longest)) if case.packed else draw(lengths(1, longest))
    keys = each(lengths(0, longest)) if case.packed or isinstance(case.keys, tuple) else draw(lengths(1, longest))
    offsets = st.integers(-longest, longest)
    return case.but(
        queries=queries,
        keys=draw(st.sampled_from([keys, queries])) if type(keys) is type(queries) else keys,
        batch=1 if case.packed else count,
        left=side(case.left),
        right=side(case.right),
        offset=each(offsets) if isinstance(case.offset, tuple) else case.offset and draw(offsets),
        seed=draw(st.integers(0, 1000)),
    )


@st.composite
def cases(draw, longest, dtypes=(torch.bfloat16, torch.float16, torch.float32)):
    """Any shape, layout, dtype, mask and features."""
    layout = draw(st.sampled_from(LAYOUTS))
    kv_heads = 1 if layout == "BMK" else draw(st.integers(1, 2)) * (2 if layout == "BMGHK" else 1)
    head_dims = st.sampled_from([64, 128, 16, 32, 256]) | st.integers(1, 32).map(lambda n: 8 * n) | st.integers(1, 70)
    dtype = draw(st.sampled_from(dtypes))
    fields = {
        "layout": layout,
        "strides": draw(_sometimes(st.sampled_from(STRIDES), "contiguous")),
        "dtype": dtype,
        "kv_heads": kv_heads,
        "heads": kv_heads * (1 if layout == "BMK" else draw(st.integers(1, 3))),
        "head_dim": draw(head_dims),
        "value_dim": draw(_sometimes(head_dims)),
    }

    # `resized` replaces these lengths, sides and offsets, keeping their kind.
    packing = "batched" if layout == "BMK" else draw(st.sampled_from(["batched", "packed", "packed", "ragged"]))
    fields["queries"], fields["keys"] = {"batched": (1, 1), "packed": ((1,), (1,)), "ragged": (1, (1,))}[packing]
    if packing != "batched":
        caches = CACHES if packing == "packed" else ("padded", "gappy", "paged")
        fields["cache"] = draw(st.none() | st.sampled_from(caches))
        fields["page_size"] = draw(st.sampled_from([16, 1, 7, 64]))
    fields["left"], fields["right"] = draw(
        st.sampled_from([(None, None), (None, 0), (1, 0), (1, 1), (0, 1), (1, None)])
    )
    if (fields["left"], fields["right"]) != (None, None):
        fields["top_left"] = draw(st.booleans())
        fields["offset"] = 0 if layout == "BMK" else draw(_sometimes(st.sampled_from([1, (1,)]), 0))

    full_dimensions = st.sampled_from(["bhqk", "hqk", "bqk", "qk", "bk", "hk", "bhq", ""])
    features = {
        "bias": full_dimensions,
        "keep": full_dimensions,
        "bias_dtype": st.just(torch.promote_types(dtype, torch.float32)),
        "alibi": st.just(True),
        "softcap": st.sampled_from([1.0, 30.0]),
        "sinks": st.just(True),
        "p": st.sampled_from([0.1, 0.5, 0.9]),
        "scale": st.sampled_from([0.05, 0.3, -0.1]),
        "lse_gradient": st.just(True),
        "gradients": st.sampled_from([(), ("query",), ("key", "value"), ("bias", "sinks")]),
    }
    fields |= {name: draw(_sometimes(strategy, getattr(Case, name))) for name, strategy in features.items()}
    return draw(resized(Case(**fields), longest))


@st.composite
def as_decode(draw, case, longest):
    """`case` with few queries on keys that are worth splitting."""
    case = draw(resized(case, longest))
    few = st.sampled_from([1, 1, 1, 2, 3])
    queries = tuple(min(count, draw(few)) for count in case.queries) if case.packed else draw(few)
    return case.but(queries=queries, gradients=(), p=0.0)


@st.composite
def served(draw):
    """The kind of call that a server makes, at a length of 1."""
    kv_heads = draw(st.sampled_from([1, 2, 4]))
    features = {"left": st.just(1), "alibi": st.just(True), "softcap": st.just(3.0), "sinks": st.just(True)}
    return Case(
        queries=(1,),
        keys=(1,),
        right=0,
        cache=draw(st.sampled_from(CACHES)),
        page_size=draw(st.sampled_from([16, 48, 1])),
        kv_heads=kv_heads,
        heads=kv_heads * draw(st.sampled_from([4, 1, 5, 8])),
        head_dim=draw(st.sampled_from([128, 64, 256])),
        dtype=draw(st.sampled_from([torch.bfloat16, torch.float16])),
        gradients=(),
        **{name: draw(_sometimes(strategy, getattr(Case, name))) for name, strategy in features.items()},
    )


def storages():
    """The arguments of `recipes.by`."""
    eight_bits = st.tuples(st.sampled_from(["int8", "fp8_e4m3"]), st.sampled_from(["layer", "head", "token"]))
    return st.tuples(st.just("int4"), st.sampled_from(["token", "head"]), st.sampled_from([1, 2, 4, 8])) | eight_bits
