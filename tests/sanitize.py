"""tests.sanitize FAMILY [CASE...]: a few small ragged launches of one kernel family, for compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m tests.sanitize cuda_tiled

Inputs are made on the CPU and results judged there, so nearly every kernel on the GPU is attn's own. Run it once
without the sanitizer to fill the compile caches. With no GPU and TRITON_INTERPRET=1 it is a dry run, in which
the reference stands in for cuda_tiled and fp8. ATTN_TARGET picks the card. Exit status 1 if any case fails.
"""

import dataclasses
import sys
import time
import traceback
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import attn
from attn import QuantizedKV, dispatch
from attn.backends.cuda import key_copies
from attn.cache import PagedKVCache, Rope, _run, rope_padded
from attn.core.dropout import SEED_OFFSET
from attn.core.prepared import CACHE
from benchmarks.decode_calls import triton_only
from benchmarks.patched import Patched
from tests.api.plain import deterministic
from tests.harness import DEVICE, GPU, Case, arguments, assert_accurate, make_inputs, oracle
from tests.harness.case import EMULATED, TARGET
from tests.harness.catalogue import CACHED, CAUSAL, GROUPED, PACKED, PAGED, SMALL

HOPPER = TARGET.capability in (0, 90)
QKV = ("query", "key", "value", "sinks")
LONG = 1 if not GPU else 4  # stretches the keys, so that rings of buffers wrap
RAGGED = PACKED.but(queries=(19, 0, 70 * LONG + 1, 1), keys=(33, 5, 140 * LONG + 3, 0), right=0)
DECODE = Case(queries=1, keys=301 * LONG, heads=4, kv_heads=1, gradients=())
DECODE_PAGED = DECODE.but(queries=(1, 1, 0, 1, 1), keys=(1, 301 * LONG, 9, 0, 70), cache="paged", right=0)
WIDE = Case(queries=37 * LONG + 1, keys=136 * LONG, head_dim=128)


def moved(inputs):
    return dataclasses.replace(inputs, **tree_map_only(torch.Tensor, lambda each: each.to(DEVICE), vars(inputs)))


def passes(case, op):
    """Both passes by hand: autograd would add kernels of its own."""
    inputs = make_inputs(case, "cpu")
    there = moved(inputs)
    _, keywords = arguments(case, there)
    del keywords["output_dtype"]
    keywords |= {"op": op, "seed": torch.tensor([12345]).to(DEVICE) if case.p else None}
    out, lse = attn.memory_efficient_attention_forward_requires_grad(**keywords)
    results = {"out": out, "lse": lse}
    if case.gradients:
        gradients = attn.attention_backward(there.dout, out, lse, **keywords, grad_lse=there.dlse)
        names = ("dquery", "dkey", "dvalue", "dbias", "dsinks")
        results |= {name: each for name, each in zip(names, gradients, strict=True) if each is not None}
    assert_accurate({name: each.cpu() for name, each in results.items()}, case, inputs, 12345 + SEED_OFFSET)


def near(out, expected, limit):
    error = ((out.cpu().double() - expected).norm() / expected.norm()).item()
    assert error < limit, f"relative error {error}"


def eight_bits(case, precision):
    inputs = make_inputs(case, "cpu")
    _, keywords = arguments(case, moved(inputs))
    op = "cuda_tiled" if GPU else "reference"
    out, _ = attn.memory_efficient_attention(**keywords, precision=precision, op=op, return_lse=True)
    near(out, oracle.solve(case, inputs, torch.float64).values["out"], 0.08)


def quantized(case, op, key_options, value_options):
    inputs = make_inputs(case, "cpu")
    kv = [
        QuantizedKV.quantize(t.nan_to_num(0), **o)
        for t, o in ((inputs.key, key_options), (inputs.value, value_options))
    ]
    inputs.key, inputs.value = (each.dequantize(torch.float64) for each in kv)
    kv = [
        QuantizedKV(q.codes.to(DEVICE), q.format, q.scale.to(DEVICE), None if q.shift is None else q.shift.to(DEVICE))
        for q in kv
    ]
    there = moved(inputs)
    mask = arguments(case, there)[1]["attn_bias"]
    out, _ = attn.memory_efficient_attention(there.query, *kv, mask, op=op, return_lse=True)
    near(out, oracle.solve(case, inputs, torch.float64).values["out"], 0.02)


def random(*shape):
    return torch.randn(shape).bfloat16()


def paged_writes(limit, rope, **formats):
    """Two steps, the second padded, that end in the cache's last slot; against the twin on the CPU."""
    found = []
    for device, kernel in ((DEVICE, True), (torch.device("cpu"), False)):
        _run.has_kernel = lambda _, kernel=kernel: kernel
        CACHE.clear()
        torch.manual_seed(0)
        cache = PagedKVCache(layers=1, kv_heads=3, head_dim=64, pages=3, dtype=torch.bfloat16, device=device, **formats)
        first, second = cache.allocate(), cache.allocate()
        turn = Rope.from_theta(48, device=device) if rope else None
        for counts, padded in (({first: 31, second: 13}, 44), ({first: 1, second: 3}, 7)):
            step = cache.reserve(counts, pad_tokens=padded)
            query, key, value = (random(1, padded, heads, 64).to(device) for heads in (6, 3, 3))
            turned = cache.append(0, key, value, step, query=query if rope else None, rope=turn)
        whole = [
            kv.cpu()
            if isinstance(kv, torch.Tensor)
            else QuantizedKV(
                kv.codes.cpu(), kv.format, kv.scale.cpu(), None if kv.shift is None else kv.shift.cpu()
            ).dequantize()
            for kv in cache[0]
        ]
        found.append(torch.cat([each.double().flatten() for each in (*whole, *([turned.cpu()] if rope else []))]))
    near(*found, limit)
    ran.add(("write", "cache kernel"))


def padded_writes():
    found = []
    for device, kernel in ((DEVICE, True), (torch.device("cpu"), False)):
        _run.has_kernel = lambda _, kernel=kernel: kernel
        CACHE.clear()
        torch.manual_seed(0)
        mask = attn.bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            [2, 0, 1, 3], 10, [5, 4, 1, 10], device=device
        )
        tensors = [random(1, rows, heads, 40).to(device) for rows, heads in ((6, 4), (6, 2), (6, 2), (40, 2), (40, 2))]
        turned = rope_padded(*tensors, mask)
        found.append(torch.cat([each.cpu().double().flatten() for each in (turned, *tensors[3:])]))
    near(*found, 0.01)
    ran.add(("write", "cache kernel"))


def in_order(function, *given):
    with deterministic():
        function(*given)


def on_copied_keys(function, *given):
    with Patched(mock.patch.object(key_copies, "pays", lambda *_: True)):
        function(*given)


def latent(heads):
    query, cache = random(3, 2, heads, 576), random(15, 64, 1, 576)
    tables = {"key_lengths": torch.tensor([300, 0, 65]).int(), "block_tables": torch.randperm(15).int().view(3, 5)}

    def attend(query, cache, device):
        mask = attn.bias.SequenceMask(**{name: each.to(device) for name, each in tables.items()}, page_size=64)
        cache = cache.to(device)
        return attn.memory_efficient_attention(query.to(device), cache, cache[..., :512], mask)

    near(attend(query, cache, DEVICE), attend(query.double(), cache.double(), "cpu"), 0.01)


def in_triton(function, *given):
    with triton_only():
        function(*given)


def on(op, **cases):
    return {name: (passes, case, op) for name, case in cases.items()}


def forward_only(**cases):
    return {name: case.but(gradients=()) for name, case in cases.items()}


INT4, INT8, FP8 = (
    {"format": "int4", "groups": 4},
    {"format": "int8", "per": "layer"},
    {"format": "fp8_e4m3", "per": "layer"},
)
CODED = DECODE.but(queries=(1, 2), keys=(270 * LONG, 21), kv_heads=2, right=0, cache="paged")
EIGHT = Case(queries=(130, 1, 0, 300, 77), right=0, heads=2, kv_heads=1, head_dim=128, gradients=())
ONLY_ON_HOPPER = {
    "codes": (quantized, CODED.but(queries=(70, 2)), "cuda_tiled", INT8, FP8),
    "copied_codes": (on_copied_keys, quantized, CODED.but(queries=(70, 2)), "cuda_tiled", INT8, FP8),
    "ordered": (in_order, passes, WIDE.but(right=0), "cuda_tiled"),
    "ordered_and_rounded": (in_order, passes, WIDE.but(keys=300), "cuda_tiled"),
}
FAMILIES = {
    "cuda_tiled": on(
        "cuda_tiled" if GPU or EMULATED else "reference",
        packed=RAGGED,
        tma_bias_128=WIDE.but(bias="hqk", gradients=QKV),
        everything_packed=SMALL["everything_packed"].but(gradients=QKV),
        block_masks=WIDE.but(queries=150, keys=300, rule="(i + j) % 7 != 0", blocks="qk"),
        score_function=CAUSAL.but(score_mod="s * 0.5 + (i - j) * 0.01"),
        grouped=GROUPED.but(queries=133),
        head_dim_72=CAUSAL.but(queries=131, head_dim=72),
        head_dim_256=RAGGED.but(heads=1, head_dim=256),
        **forward_only(paged=PAGED.but(keys=(70 * LONG, 5, 37))),
        **forward_only(pages_of_one=PAGED.but(keys=(70 * LONG, 5, 37), page_size=1)),
        **forward_only(**{"head_dim_512": RAGGED.but(heads=1, head_dim=512)} if HOPPER else {}),
    )
    | (ONLY_ON_HOPPER if HOPPER and GPU else {}),
    "fp8": {
        "packed_fp8": (eight_bits, EIGHT, "fp8"),
        "dense_int8": (eight_bits, EIGHT.but(queries=133, keys=517, right=None, kv_heads=2), "int8_fp8"),
        "padded_cache": (eight_bits, EIGHT.but(queries=(3, 140), keys=(200, 141), cache="padded"), "fp8"),
    },
    "triton_tiled": on(
        "triton_tiled",
        packed=RAGGED,
        everything_packed=SMALL["everything_packed"],
        paged=PAGED,
        head_dim_72=CAUSAL.but(head_dim=72),
        bias_width_77=Case(keys=77, bias="bhqk"),
    ),
    "rocm_qr": on(
        "rocm_qr",
        **forward_only(
            packed=RAGGED,
            head_dim_128=CAUSAL.but(queries=37 * LONG + 1, keys=131 * LONG, top_left=False, head_dim=128),
            head_dim_72=CAUSAL.but(head_dim=72),
            padded_window=CACHED.but(left=11, right=0),
            bias_width_77=Case(keys=77, bias="bhqk"),
        ),
    ),
    "split_k": on(
        "split_k",
        dense=DECODE.but(batch=3 if GPU else 1),
        paged=DECODE_PAGED,
        drafts=DECODE_PAGED.but(queries=(5, 16, 0, 1, 7), heads=8, page_size=1),
        gappy=DECODE_PAGED.but(cache="gappy"),
        head_dims_96_and_80=DECODE_PAGED.but(head_dim=96, value_dim=80),
        head_dims_160_and_48=DECODE_PAGED.but(head_dim=160, value_dim=48),
        every_feature=DECODE_PAGED.but(
            queries=(2, 3, 0, 1, 1), heads=6, kv_heads=2, bias="hqk", keep="qk", alibi=True, softcap=3.0, sinks=True
        ),
    )
    | {
        "triton_paged": (in_triton, passes, DECODE_PAGED, "split_k"),
        "triton_int4": (in_triton, quantized, CODED.but(head_dim=128), "split_k", INT4, INT4 | {"groups": 2}),
        "int8_fp8": (quantized, CODED, "split_k", INT8, FP8),
        "drafts": (quantized, CODED.but(heads=32), "split_k", INT8, FP8),
        "int4": (quantized, CODED.but(head_dim=128), "split_k", INT4, INT4 | {"groups": 2}),
    }
    | (on(None, mixed=DECODE_PAGED.but(queries=(1, 70, 3, 17, 16), keys=(1204, 90, 0, 17, 300))) if GPU else {})
    | ({"mla": (latent, 32), "mla_128_heads": (latent, 128)} if HOPPER and GPU else {}),
    "cache": {
        "rope": (lambda: paged_writes(0.01, True),),
        "int4_fp8": (lambda: paged_writes(0.03, False, key_format="int4", value_format="fp8_e4m3"),),
        "rope_padded": (padded_writes,),
    },
}

if len(sys.argv) < 2 or sys.argv[1] not in FAMILIES or not set(sys.argv[2:]) <= set(FAMILIES[sys.argv[1]]):
    sys.exit(__doc__ + "\n" + "\n".join(f"{family}: {' '.join(cases)}" for family, cases in FAMILIES.items()))
family, failed, backends = sys.argv[1], [], set()
for name in sys.argv[2:] or FAMILIES[family]:
    function, *given = FAMILIES[family][name]
    start, ran = time.time(), set()
    with dispatch.recording() as launches:
        try:
            function(*given)
        except Exception:
            traceback.print_exc(limit=-3)
            failed.append(name)
    ran |= {(launch[0], launch.implementation) for launch in launches}
    backends |= {backend for _, backend in ran}
    print(
        f"{family} {name}: {'FAILED' if name in failed else 'ok'} {sorted(ran)} {time.time() - start:.1f} s", flush=True
    )
print(f"{family} on {DEVICE}: ran {sorted(backends)}; failed {failed}")
sys.exit(bool(failed))
