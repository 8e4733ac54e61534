"""The named cases that every backend must get right.

A GPU compiles kernels for each combination of dtype, head dims and features, so cases share combinations
wherever they can: sizes are free, but a new combination costs seconds.
"""

import torch

from tests.harness.case import GPU, Case

CAUSAL = Case(queries=70, right=0, top_left=True)
PACKED = Case(queries=(19, 70, 1), keys=(33, 75, 6))
CACHED = Case(queries=(1, 5, 18), keys=(70, 5, 37), cache="padded")
PAGED = CACHED.but(cache="paged", right=0)
GROUPED = CAUSAL.but(queries=37, heads=4, kv_heads=2)
EVERY_FEATURE = {"heads": 4, "kv_heads": 2, "alibi": True, "softcap": 3.0, "sinks": True, "lse_gradient": True}

MASKS = {
    "none": Case(queries=37, keys=150, batch=2),
    "one_query_one_key": Case(queries=1),
    "whole_tiles": Case(queries=128, heads=1),
    "causal": CAUSAL.but(queries=150),
    "causal_bottom_right": Case(queries=37, keys=150, right=0),
    "causal_window": Case(queries=150, left=20, right=0),
    "two_sided_window": Case(queries=70, keys=150, left=9, right=33),
    "offset": CAUSAL.but(queries=20, keys=90, offset=41),
    "negative_offset": CAUSAL.but(offset=-30),
    "offset_by_sequence": CAUSAL.but(queries=20, keys=90, batch=2, offset=(64, -3)),
    "padded_on_the_left": Case(queries=30, keys=(30, 7), batch=2, cache="gappy", right=0),
    "packed": PACKED,
    "packed_causal": PACKED.but(right=0, top_left=True),
    "packed_causal_window": PACKED.but(left=6, right=0, top_left=True),
    "packed_bottom_right": PACKED.but(right=0),
    "packed_bottom_right_window": PACKED.but(left=6, right=0),
    "padded": CACHED,
    "padded_causal": CACHED.but(right=0),
    "padded_causal_window": CACHED.but(left=11, right=0),
    "padded_two_sided_window": CACHED.but(left=11, right=2),
    "gappy": CACHED.but(cache="gappy"),
    "gappy_causal": CACHED.but(cache="gappy", right=0),
    "overlapping_keys": CACHED.but(cache="overlapping", right=0),
    "paged": PAGED.but(right=None),
    "paged_causal": PAGED,
    "paged_gappy": PAGED.but(cache="paged_gappy", right=None),
    "paged_gappy_causal": PAGED.but(cache="paged_gappy"),
    "shared_pages": PAGED.but(cache="shared_pages"),
    "pages_of_7": PAGED.but(page_size=7),
    "pages_of_128": PAGED.but(keys=(140, 5, 128), page_size=128),
}
if not GPU:  # the interpreter pays for each head, and the cases below have several
    MASKS = {name: case.but(heads=1) for name, case in MASKS.items()}

FEATURES = {
    "bias": Case(batch=2, keys=72, bias="bhqk"),
    "causal_float32_bias": CAUSAL.but(bias="hqk", bias_dtype=torch.float32),
    "alibi": Case(queries=37, keys=70, alibi=True),
    "softcap": CAUSAL.but(softcap=2.0),
    "sinks": CAUSAL.but(keys=20, top_left=False, sinks=True),
    "dropout": CAUSAL.but(batch=2, p=0.3),
    "dropout_of_everything": CAUSAL.but(p=1.0),
    "lse_gradient": CAUSAL.but(lse_gradient=True),
    "float32_output": CAUSAL.but(output_dtype=torch.float32, gradients=()),
    "inference": CAUSAL.but(gradients=()),
    "grouped_heads": GROUPED,
    "decode_grouped_window": GROUPED.but(queries=1, keys=150, batch=2, left=70, top_left=False),
    "decode_grouped_causal": GROUPED.but(queries=3, keys=150, top_left=False),
    "everything_packed": PACKED.but(left=40, right=0, bias="hqk", keep="qk", p=0.2, **EVERY_FEATURE),
    "everything_paged": PAGED.but(cache="paged_gappy", bias="qk", **EVERY_FEATURE),
}

LAYOUTS = {
    "three_dimensions": CAUSAL.but(batch=2, heads=1, layout="BMK"),
    "three_dimensions_bias": Case(batch=2, keys=72, heads=1, layout="BMK", bias="bhqk"),
    "five_dimensions": GROUPED.but(layout="BMGHK", strides="fused"),
    "five_dimensions_expanded": GROUPED.but(layout="expanded"),
}

DTYPES = {
    "float16": CAUSAL.but(dtype=torch.float16),
    "float32": CAUSAL.but(dtype=torch.float32),
    "float64": PACKED.but(dtype=torch.float64, right=0, bias="hqk", p=0.2, **EVERY_FEATURE),
}

HEAD_DIMS = {
    f"head_dim_{dim}": CAUSAL.but(heads=2 if GPU else 1, head_dim=dim) for dim in (1, 20, 72, 100, 128, 256, 512)
}
HEAD_DIMS["head_dim_192_value_dim_128"] = CAUSAL.but(head_dim=192, value_dim=128)
HEAD_DIMS["head_dim_32_value_dim_64"] = CAUSAL.but(head_dim=32, value_dim=64)

SMALL = MASKS | FEATURES | LAYOUTS | DTYPES | HEAD_DIMS

# Several tiles of up to 256 rows in each direction, and more tiles than a GPU has multiprocessors.
_LONG = {"queries": 1100, "batch": 4, "heads": 8}
_LONG_PACKED = {"queries": (700, 1, 0, 513, 1030, 256), "keys": (700, 300, 9, 640, 1030, 256), "heads": 16}
_LONG_CACHED = {"queries": (1, 300, 17, 520), "keys": (2100, 300, 1025, 900), "heads": 16}
LARGE = {
    "none": Case(keys=900, **_LONG),
    "causal_4k": CAUSAL.but(queries=4096, head_dim=128),
    "causal_tall": Case(keys=500, right=0, **_LONG),
    "causal_wide": Case(keys=1700, right=0, **_LONG),
    "causal_window": Case(left=300, right=0, **_LONG),
    "two_sided_window": Case(keys=1300, left=129, right=400, **_LONG),
    "none_128": Case(keys=1300, head_dim=128, **_LONG),
    "grouped_heads": GROUPED.but(**_LONG, kv_heads=4),
    "grouped_heads_128": GROUPED.but(**_LONG, kv_heads=2, head_dim=128),
    "bias": Case(queries=600, keys=712, batch=4, heads=8, bias="bhqk"),
    "packed": Case(**_LONG_PACKED),
    "packed_causal": Case(right=0, top_left=True, **_LONG_PACKED),
    "packed_causal_128": Case(right=0, head_dim=128, **_LONG_PACKED),
    "packed_many": Case(queries=tuple(length * 37 % 150 for length in range(60)), heads=4, right=0, top_left=True),
    "everything_packed": SMALL["everything_packed"].but(**_LONG_PACKED | {"heads": 4, "left": 300}),
    "decode": SMALL["decode_grouped_causal"].but(keys=4100, batch=9),
    **{name: SMALL[name].but(**_LONG_CACHED) for name in ("padded_causal", "overlapping_keys", "shared_pages")},
    **{
        name: SMALL[name].but(**_LONG)
        for name in (
            *("causal", "alibi", "softcap", "sinks", "dropout", "lse_gradient", "float16", "float32"),
            *("head_dim_72", "head_dim_128", "head_dim_256", "head_dim_512", "head_dim_192_value_dim_128"),
        )
    },
}
