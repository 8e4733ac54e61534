"""The calls that every strategy must get right, and a way to make one of them on real ranks."""

from functools import partial

import torch
import torch.distributed as dist

from attn.distributed import context_parallel_attention, gather_sequence, shard_sequence
from tests.harness import Case, arguments, assert_accurate, make_inputs
from tests.harness.call import in_layout

BASE = Case(queries=37, heads=4, head_dim=8, dtype=torch.float32)
DOCUMENTS = (5, 1, 0, 23, 3, 9)
CASES = {
    "full": BASE.but(batch=2, value_dim=5, lse_gradient=True),
    "causal": BASE.but(queries=48, right=0, top_left=True, batch=2, strides="fused"),
    "causal-window": BASE.but(left=3, right=0, scale=0.5),
    "two-sided-window": BASE.but(left=9, right=14, alibi=True),
    "packed": BASE.but(queries=DOCUMENTS, lse_gradient=True),
    "packed-window": BASE.but(queries=DOCUMENTS, left=6, right=0, top_left=True),
    "everything": BASE.but(
        queries=DOCUMENTS, right=0, kv_heads=2, softcap=2.0, alibi=True, sinks=True, lse_gradient=True
    ),
    "mqa": BASE.but(right=0, heads=6, kv_heads=1, sinks=True),
    "gqa-split-unevenly": BASE.but(right=0, heads=10, kv_heads=2, alibi=True),
    "groups": BASE.but(right=0, heads=8, kv_heads=4, layout="BMGHK", sinks=True, alibi=True, bias="hk"),
    "expanded": BASE.but(right=0, heads=4, kv_heads=2, layout="expanded"),
    "more-keys": BASE.but(queries=11, keys=50, right=0, alibi=True),
    "empty-rows": BASE.but(queries=40, keys=9, right=0, lse_gradient=True),
    "fewer-rows-than-ranks": BASE.but(queries=1, keys=3),
    "padded-batch": BASE.but(batch=3, keys=(37, 0, 12), cache="gappy", right=0),
    "overlapping-keys": BASE.but(queries=(7, 12, 9), keys=(11, 6, 14), cache="overlapping"),
    "dense": BASE.but(batch=2, right=0, bias="hqk", keep="bk", sinks=True),
    "only-the-bias-learns": BASE.but(bias="k", gradients=("bias",)),
    "only-the-value-learns": BASE.but(right=0, gradients=("value",)),
    "bfloat16": BASE.but(right=0, kv_heads=2, dtype=torch.bfloat16, output_dtype=torch.float32, sinks=True),
    "float16": BASE.but(queries=DOCUMENTS, right=0, dtype=torch.float16),
    "float64": BASE.but(right=0, dtype=torch.float64, sinks=True),
}
ON_EVERY_SIZE = ["full", "causal", "causal-window", "packed-window", "everything", "mqa", "dense", "bfloat16"]


def check_on_ranks(group, case, strategy, layout="zigzag", device="cpu", **options):
    """Runs in each rank's process. Holds the gathered results and the summed gradients to the oracle."""
    inputs = make_inputs(case, device)
    leaves, keywords = arguments(case, inputs)
    cut = partial(shard_sequence, group=group, layout=layout)
    gather = partial(gather_sequence, group=group, layout=layout)
    keywords |= {name: cut(keywords[name]) for name in ("query", "key", "value")}
    out, lse = context_parallel_attention(
        **keywords, group=group, strategy=strategy, layout=layout, return_lse=True, **options
    )
    assert out.dtype == (case.output_dtype or case.dtype) and out.is_contiguous() and lse.is_contiguous()

    upstream = {out: cut(in_layout(case, inputs.dout.to(out.dtype)))}
    if inputs.dlse is not None:
        upstream[lse] = cut(inputs.dlse, -1).view(lse.shape)
    torch.autograd.backward(list(upstream), list(upstream.values()))
    results = {"out": gather(out).view(inputs.dout.shape), "lse": gather(lse, -1).flatten(1, -2)}
    for name, leaf in leaves.items():
        results[f"d{name}"] = leaf.grad.contiguous()
        dist.all_reduce(results[f"d{name}"], group=group)
    assert_accurate(results, case, inputs, label=f"{strategy}, {layout}")
