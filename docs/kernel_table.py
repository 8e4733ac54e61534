"""Rewrites the table in kernels.md from what `attn.explain` says. Run it as `python -m docs.kernel_table`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import attn
from attn import bias

PAGE = Path(__file__).with_name("kernels.md")
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
TARGETS = ("sm_90", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_75", "gfx942", "gfx1100", "cpu")
LENGTH, HEADS, KV_HEADS, SEQUENCES = 4096, 32, 8, 8

Arguments = dict[str, Any]


def empty(*shape: int, dtype: torch.dtype = torch.float16, learned: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=learned)


def training(dim: int = 128, dtype: torch.dtype = torch.float16, **options: Any) -> Arguments:
    query, key = (empty(1, LENGTH, heads, dim, dtype=dtype, learned=True) for heads in (HEADS, KV_HEADS))
    return {"query": query, "key": key, "value": key, "attn_bias": bias.LowerTriangularMask(), **options}


def prefill(**options: Any) -> Arguments:
    key = empty(1, LENGTH, KV_HEADS, 128)
    return training(query=empty(1, LENGTH, HEADS, 128), key=key, value=key, **options)


def paged(
    queries: int, page_size: int = 16, sequences: int = SEQUENCES, codes: str | None = None, **options: Any
) -> Arguments:
    """Sequences of so many queries each, on a paged cache."""
    pages = LENGTH // page_size
    mask = bias.SequenceMask(
        cu_seqlens_q=empty(sequences + 1, dtype=torch.int32),
        key_lengths=empty(sequences, dtype=torch.int32),
        block_tables=empty(sequences, pages, dtype=torch.int32),
        page_size=page_size,
        causal=True,
        max_seqlen_q=queries,
    )
    key: Any = empty(sequences * pages, page_size, KV_HEADS, 128)
    key = key if codes is None else attn.QuantizedKV.quantize(key, codes)
    return {"query": empty(1, sequences * queries, HEADS, 128), "key": key, "value": key, "attn_bias": mask, **options}


def mla(top_k: int | None = None) -> Arguments:
    call = paged(1)
    cache = empty(*call["key"].shape[:2], 1, 576)
    if top_k is not None:
        call["attn_bias"] += bias.TopKMask(empty(1, SEQUENCES, top_k, dtype=torch.int32))
    return call | {"query": empty(1, SEQUENCES, 128, 576), "key": cache, "value": cache[..., :512]}


def calls() -> dict[str, dict[str, list[Arguments]]]:
    """Features share a row only while they share their kernels: `cell` checks that."""
    starts, table = empty(SEQUENCES + 1, dtype=torch.int32), empty(HEADS, LENGTH, dtype=torch.float32, learned=True)
    rule = bias.FunctionMask(lambda b, h, i, j: i >= j, LENGTH, LENGTH)
    blocks = bias.BlockSparseMask(empty(LENGTH // 128, LENGTH // 128, dtype=torch.bool), 128)
    masks = bias.LocalAttentionFromBottomRightMask(1023, 0), bias.SequenceMask(cu_seqlens_q=starts, causal=True)
    tensors = empty(LENGTH, LENGTH), empty(LENGTH, LENGTH, dtype=torch.bool)
    return {
        "Training": {
            "Unmasked, causal, windowed or packed": [training(), *(training(attn_bias=m) for m in (None, *masks))],
            "bfloat16": [training(dtype=torch.bfloat16)],
            "float32": [training(dtype=torch.float32)],
            "Head dim 64": [training(64)],
            "Head dim 256": [training(256)],
            "Head dim 512": [training(512)],
            "Dropout": [training(p=0.1)],
            "Softcap, sinks or ALiBi": [
                training(softcap=30.0),
                training(sinks=empty(HEADS, learned=True)),
                training(attn_bias=bias.ALiBi(empty(HEADS, dtype=torch.float32))),
            ],
            "A bias or mask tensor": [training(attn_bias=each) for each in tensors],
            "A learned bias": [training(attn_bias=empty(LENGTH, LENGTH, learned=True))],
            "`FunctionMask` or `BlockSparseMask`": [training(attn_bias=rule), training(attn_bias=blocks)],
            "`score_mod`": [training(score_mod=lambda score, b, h, i, j: score + table[h, j])],
            "`TopKMask`": [training(attn_bias=bias.TopKMask(empty(1, LENGTH, 512, dtype=torch.int32)))],
            "`deterministic=True`": [training(deterministic=True)],
        },
        "Prefill": {
            "Paged cache": [paged(512, sequences=1)],
            "One-token pages": [paged(512, page_size=1, sequences=1)],
            "INT8 or FP8 cache": [paged(512, sequences=1, codes=each) for each in ("int8", "fp8_e4m3")],
            "INT4 cache": [paged(512, sequences=1, codes="int4")],
            "`precision=`": [prefill(precision=each) for each in ("fp8", "int8_fp8")],
        },
        "Decoding": {
            "Paged cache": [paged(1)],
            "One-token pages": [paged(1, page_size=1)],
            "INT8, FP8 or INT4 cache": [paged(1, codes=each) for each in ("int8", "fp8_e4m3", "int4")],
            "16 draft tokens": [paged(16)],
            "MLA": [mla()],
            "MLA with `TopKMask`": [mla(top_k=2048)],
            "`batch_invariant=True`": [paged(1, batch_invariant=True)],
        },
    }


def kernels(call: Arguments, target: str) -> str:
    chosen = attn.explain(**call, target=target)
    passes = [chosen.forward_implementation, *[chosen.backward_implementation] * call["query"].requires_grad]
    return ", ".join(dict.fromkeys(name or "none" for name in passes))


def cell(label: str, variants: list[Arguments], target: str) -> str:
    found = {kernels(call, target) for call in variants}
    if len(found) > 1:
        raise ValueError(f"the calls of {label!r} run on different kernels on {target}, {sorted(found)}: split the row")
    return found.pop()


def line(cells: Iterable[str]) -> str:
    return "|" + "".join(f" {each} |" if each else "|" for each in cells) + "\n"


def table() -> str:
    """Targets that agree in every row share a column."""
    rows = [row for title, group in calls().items() for row in [(f"**{title}**", []), *group.items()]]
    columns: dict[tuple[str, ...], list[str]] = {}
    for target in TARGETS:
        cells = tuple(cell(label, variants, target) if variants else "" for label, variants in rows)
        columns.setdefault(cells, []).append(target)
    head = line(["Call", *map(", ".join, columns.values())]) + "|---" * (len(columns) + 1) + "|\n"
    return head + "".join(map(line, zip((label for label, _ in rows), *columns, strict=True)))


def current_page() -> str:
    return TABLE.sub(table(), PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
