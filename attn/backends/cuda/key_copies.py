"""A long prefill on keys that TMA cannot bring: when they are gathered once into a copy, and that launch."""

from torch import Tensor

from attn.backends.cuda import launch, params
from attn.backends.cuda.key_splits import Shape
from attn.backends.cuda.variants import Variant
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most
from attn.core.problem import Problem
from attn.core.quantized import features_in

MOST_BYTES = 256 << 20
# Of queries for each KV head. A copy costs about three tiles' work, and spares each 70% on codes or 15% on small pages.
_FEWEST_ROWS_ON_CODES, _FEWEST_ROWS = 1024, 4096
_THREADS, _RESIDENT_BLOCKS = 256, 8


def pays(problem: Problem, shape: Shape) -> bool:
    fewest = ceil_div(_FEWEST_ROWS_ON_CODES if problem.quantized else _FEWEST_ROWS, problem.sharing)
    if most(problem.query.shape[1]) < fewest:
        return False
    batches, columns, groups, heads = _outer_shape(problem)
    row_bytes = 2 * groups * heads * (problem.query.shape[-1] + features_in(problem.value))
    return later(_pays, shape.queries, fewest, batches * columns * row_bytes)


def _pays(queries: int, fewest: int, size: int) -> bool:
    return queries >= fewest and size <= MOST_BYTES


def _outer_shape(problem: Problem) -> tuple[int, ...]:
    shape = problem.key.shape
    return (problem.sequences, problem.key_capacity, *shape[2:4]) if problem.mask.paged else shape[:4]


def copies(problem: Problem, variant: Variant) -> tuple[Tensor, Tensor]:
    """K and V as numbers. Only the rows that a query sees are written."""
    outer, features = _outer_shape(problem), variant.features
    key, value = (problem.query.new_empty(*outer, width) for width in (features.head_dim, features.value_dim))
    blocks = ceil_div(_RESIDENT_BLOCKS * launch.multiprocessors(problem), problem.sequences)
    sources = {
        "k": (problem.key, problem.key_coefficients, key),
        "v": (problem.value, problem.value_coefficients, value),
    }
    fields = {
        **{
            name: {"from": params.strided(rows), "scales": params.scales(coefficients), "to": params.strided(copy)}
            for name, (rows, coefficients, copy) in sources.items()
        },
        "mask": params.mask(problem),
        "pages": params.pages(problem),
        "blocks": params.divisor(blocks),
        "heads": params.divisor(outer[2] * outer[3]),
        "heads_per_group": params.divisor(outer[3]),
        "spare_rows": problem.spare_queries,
    }
    packed = variant.struct("CopyParams").pack(fields)
    launch.launch(variant, "attn_copy_keys", problem, blocks * problem.sequences, _THREADS, 0, packed)
    return key, value
