"""The decoding kernel for many rows: which calls it takes, its variants, and its launch."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from attn.backends.base import Refusal
from attn.backends.cuda import decode, launch, params
from attn.backends.cuda.codings import Coding, codings
from attn.backends.cuda.decode_tiles import partial_row_bytes
from attn.backends.cuda.forward import gathers as forward_gathers
from attn.backends.cuda.variants import BOOKKEEPING_BYTES, GROUP_ROWS, SHARED_LIMIT, Variant, tile_bytes
from attn.core.arithmetic import ceil_div
from attn.core.bound import most
from attn.core.problem import Coefficients, Outputs, Problem

_WIDEST_IN_A_GROUP = 256
_SPLIT_BYTES = 128
_COMBINING_THREADS = 256
_COMBINERS = 8  # blocks of the second kernel for each of the first; more only wait for their turn


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideDecode(Variant):
    FILE = "sm90/wide_decode.cu"

    key: Coding
    value: Coding
    value_in_key: bool = False
    out_type: torch.dtype = torch.bfloat16
    sinks: bool = False
    paged: bool = False
    long_indices: bool = False
    block_keys: int = 64
    stages: int = 2
    run: int = 0  # rows that one load by TMA takes; with 0 they are gathered

    @property
    def groups(self) -> int:
        """Of consumer warps."""
        return ceil_div(self.features.value_dim, _WIDEST_IN_A_GROUP)

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def piece_columns(self) -> int:
        """Of a buffer of keys, that are filled and freed together."""
        in_pieces = self.groups > 1 and self.value_in_key and self.run > 0
        return self.features.value_dim // self.groups if in_pieces else self.features.head_dim

    @property
    def stage_bytes(self) -> int:
        value_dim = 0 if self.value_in_key else self.features.value_dim
        return tile_bytes(self.block_keys, self.features.head_dim) + tile_bytes(self.block_keys, value_dim)

    @property
    def shared_bytes(self) -> int:
        probs = (self.groups - 1) * tile_bytes(GROUP_ROWS, self.block_keys)
        return (
            tile_bytes(GROUP_ROWS, self.features.head_dim) + self.stages * self.stage_bytes + probs + BOOKKEEPING_BYTES
        )

    @property
    def product_widths(self) -> tuple[int, int]:
        return self.block_keys, self.features.value_dim // self.groups

    def constants(self) -> dict[str, object]:
        constants = super().constants() | {"groups": self.groups, "split_bytes": _SPLIT_BYTES}
        constants |= {"piece_columns": self.piece_columns, "combiners": _COMBINERS}
        del constants["key"], constants["value"]
        return constants | self.key.constants("key") | self.value.constants("value")


def with_stages(variant: WideDecode) -> WideDecode:
    deeper = (dataclasses.replace(variant, stages=stages) for stages in range(6, 2, -1))
    return next((each for each in deeper if each.shared_bytes <= SHARED_LIMIT), variant)


def refusals(problem: Problem, outputs: Outputs) -> Iterator[Refusal]:
    mask, head_dim, value_dim = problem.mask, problem.query.shape[-1], outputs.out.shape[-1]
    if mask.dense_terms or problem.dropout is not None:
        yield Refusal("takes no tensor bias or mask, and no dropout")
    if mask.indices is not None and mask.slopes is not None:
        yield Refusal("takes no ALiBi under a TopKMask")
    # Its producer converts codes more slowly than memory delivers them, so only MLA gains.
    is_mla = _is_latent(problem) and head_dim > _WIDEST_IN_A_GROUP
    if any(each is None or each.groups for each in codings(problem)) or (problem.quantized and not is_mla):
        yield Refusal("takes codes only for MLA, in 8 bits with one scale for a head")
    elif head_dim % 16 or value_dim % (16 if value_dim <= _WIDEST_IN_A_GROUP else 128) or value_dim > 512:
        yield Refusal("takes head dimensions that are multiples of 16, and values up to 256, 384 or 512 wide")
    elif _variant_for(problem, outputs).shared_bytes > SHARED_LIMIT:
        yield Refusal("has room for heads this wide only if V is a view of K")
    keys = most(problem.key_capacity if mask.indices is None else mask.indices.shape[-1])
    if min(keys, mask.most_in_band if mask.indices is None else keys) > problem.long_sum:
        yield Refusal(f"sums at most {problem.long_sum} keys")
    yield from decode.step_refusals(problem, keys, _heads_in_a_tile(problem))


def _is_latent(problem: Problem) -> bool:
    """V is K's first features, as in MLA."""
    return problem.value_in_key and problem.value.shape[-1] <= problem.key.shape[-1]


def _variant_for(problem: Problem, outputs: Outputs) -> WideDecode:
    mask, features, (key, value) = problem.mask, params.features_of(problem), codings(problem)
    assert key is not None and value is not None
    variant = WideDecode(
        features=features,
        key=key,
        value=value,
        value_in_key=_is_latent(problem),
        out_type=outputs.out.dtype,
        sinks=problem.sinks is not None,
        paged=mask.paged,
        long_indices=mask.indices is not None and mask.indices.dtype is torch.int64,
    )
    longer = with_stages(dataclasses.replace(variant, block_keys=128))
    roomy = longer.stages > 2 and mask.indices is None
    variant = longer if roomy else with_stages(variant)
    # TMA bounds only the end of a run, and reads no codes.
    in_runs = not (features.top_k or features.left_bound or problem.quantized or forward_gathers(problem))
    run = math.gcd(mask.page_size, variant.block_keys) if in_runs else 0
    # With only two buffers, there is no time to issue many short loads.
    return dataclasses.replace(variant, run=run if variant.stages > 2 or run == variant.block_keys else 0)


def _heads_in_a_tile(problem: Problem) -> int:
    """As many as fit beside all of a sequence's queries. The others go to other blocks, which share the keys in L2.

    Multicast within a cluster would halve those reads, but is slower, since each block then waits for the other.
    """
    listed = problem.mask.indices is not None
    sharing, queries = (problem.sharing_a_list, 1) if listed else (problem.sharing, problem.likely_queries)
    return next(n for n in range(sharing, 0, -1) if sharing % n == 0 and (n * queries <= GROUP_ROWS or n == 1))


def forward(problem: Problem, outputs: Outputs) -> None:
    query, key, value, mask = problem[:4]
    variant, heads = _variant_for(problem, outputs), _heads_in_a_tile(problem)
    all_heads, value_dim = query.shape[2] * query.shape[3], variant.features.value_dim
    stream_k = decode.stream_k(problem, heads, variant.block_keys, combine_cost=0.02)
    blocks = decode.blocks_of(stream_k)
    partial_bytes = 2 * GROUP_ROWS * partial_row_bytes(value_dim)
    # Each block writes its partials, and they are read again.
    stream_k["cut_cost"] = 2 * min(problem.likely_queries * heads, GROUP_ROWS) * value_dim * 8 // variant.stage_bytes
    scratch = query.new_empty(blocks * (partial_bytes + _SPLIT_BYTES) // query.itemsize).data_ptr()
    fields = {
        "k": _cache(key, problem.key_coefficients, variant.run),
        "v": _cache(value, problem.value_coefficients, 0 if variant.value_in_key else variant.run),
        "q": params.strided(query),
        "out": params.strided(outputs.out),
        "mask": params.mask(problem),
        "scoring": params.scoring(problem),
        "pages": params.pages(problem),
        "sinks": params.address(problem.sinks),
        "lse": params.address(outputs.lse),
        "partials": scratch,
        "opened": scratch + blocks * partial_bytes,
        "stream_k": stream_k,
        "runs_per_kv_head": params.divisor(problem.sharing // heads),
    }
    if mask.indices is not None:
        fields["indices"] = params.dense(mask.indices.permute(0, 2, 3, 1, 4))
        fields["heads_per_list"] = params.divisor(all_heads // mask.indices.shape[3])
        stream_k["top_k"] = mask.indices.shape[4]
    packed, combiners = variant.struct("Params").pack(fields), blocks * _COMBINERS
    shape = blocks, variant.threads, variant.shared_bytes
    launch.launch(variant, "attn_wide_decode", problem, *shape, packed, dependent=True)
    launch.launch(variant, "attn_combine_splits", problem, combiners, _COMBINING_THREADS, 0, packed, dependent=True)


def _cache(rows: torch.Tensor, coefficients: Coefficients | None, run: int) -> params.Fields:
    return {"rows": params.operand(rows, run), "scale": params.scales(coefficients)}
