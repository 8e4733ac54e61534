"""Lays the dense terms of a bias over each other, without filling out a square that none of them holds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attn.bias._checks import MaskError
from attn.core.arithmetic import ceil_div, smaller
from attn.core.mask import MAX_LENGTH, MIN_SPARSE_BLOCK, MaskSpec

_SCORE_DIMS = {-2, -1}


def overlay(spec: MaskSpec, layer: MaskSpec, scored: bool = False) -> MaskSpec:
    """`spec` with the dense terms and slopes of `layer` as well.

    A second bool term may become a bias of -inf, unless the call is `scored`: a score function could undo that.
    """
    if layer.by_blocks:
        spec = _with_blocks(spec, layer)
    keep, slopes = layer.keep, layer.slopes
    biases = [bias for bias in (spec.bias, spec.second_bias, layer.bias, layer.second_bias) if bias is not None]
    if keep is None or spec.keep is None:
        keep = spec.keep if keep is None else keep
    elif scored or _growth(spec.keep, keep) == 0:
        keep = _joined(torch.logical_and, spec.keep, keep)
    else:
        smaller, keep = (keep, spec.keep) if len(_spanned(keep)) < len(_spanned(spec.keep)) else (spec.keep, keep)
        biases.append(torch.where(_distinct(smaller), 0.0, -math.inf).bfloat16().expand(smaller.shape))
    if slopes is None or spec.slopes is None:
        slopes = spec.slopes if slopes is None else slopes
    else:
        slopes = _joined(torch.add, spec.slopes, slopes)
    if layer.indices is not None:
        if spec.indices is not None:
            raise MaskError("cannot combine two TopKMasks: give one the keys that both list")
        spec = spec._replace(indices=layer.indices)
    bias, second_bias = _at_most_two(biases)
    return spec._replace(bias=bias, second_bias=second_bias, keep=keep, slopes=slopes)


def sparse_spec(blocks: Tensor, rows: int, columns: int) -> MaskSpec:
    """A dimension with one block broadcasts."""
    queries, keys = [
        MAX_LENGTH if count == 1 else smaller(count * size, MAX_LENGTH)
        for count, size in zip(blocks.shape[-2:], (rows, columns), strict=True)
    ]
    return MaskSpec(
        sparse_blocks=blocks, sparse_rows=rows, sparse_columns=columns, covered_queries=queries, covered_keys=keys
    )


def _with_blocks(spec: MaskSpec, layer: MaskSpec) -> MaskSpec:
    if layer.rule_blocks is not None:
        assert spec.rule_blocks is None  # `+` and `&` have merged them
        spec = spec._replace(rule_blocks=layer.rule_blocks, rule_bitmaps=layer.rule_bitmaps)
    queries = smaller(spec.covered_queries, layer.covered_queries)
    keys = smaller(spec.covered_keys, layer.covered_keys)
    if (blocks := layer.sparse_blocks) is not None:
        rows, columns = layer.sparse_rows, layer.sparse_columns
        if spec.sparse_blocks is not None:
            rows, columns = math.gcd(rows, spec.sparse_rows), math.gcd(columns, spec.sparse_columns)
            if min(rows, columns) < MIN_SPARSE_BLOCK:
                raise MaskError(
                    f"cannot combine BlockSparseMasks with blocks of {spec.sparse_rows} x {spec.sparse_columns} and of "
                    f"{layer.sparse_rows} x {layer.sparse_columns}, which share no divisor from {MIN_SPARSE_BLOCK} up"
                )
            first, second = [_refined(each, rows, columns, queries, keys) for each in (spec, layer)]
            _check_alike(first, second)
            blocks = first & second
        spec = spec._replace(sparse_blocks=blocks, sparse_rows=rows, sparse_columns=columns)
    return spec._replace(covered_queries=queries, covered_keys=keys)


def _refined(spec: MaskSpec, rows: int, columns: int, queries: int, keys: int) -> Tensor:
    """Its sparse blocks, cut into smaller ones as far as these lengths."""
    blocks = spec.sparse_blocks
    assert blocks is not None
    for dim, own, size, length in ((-2, spec.sparse_rows, rows, queries), (-1, spec.sparse_columns, columns, keys)):
        if blocks.shape[dim] != 1:
            blocks = blocks.repeat_interleave(own // size, dim).narrow(dim, 0, ceil_div(length, size))
    return blocks


def with_one_bias(spec: MaskSpec) -> MaskSpec:
    if spec.bias is None or spec.second_bias is None:
        return spec
    return spec._replace(bias=spec.bias + spec.second_bias, second_bias=None)


def _at_most_two(biases: list[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    """With the same sum. Kernels give the first its gradient more cheaply, so that is the one that needs it."""
    while len(biases) > 1:
        pairs = [(i, j) for j in range(len(biases)) for i in range(j)]
        growth, i, j = min([(_growth(biases[i], biases[j]), i, j) for i, j in pairs])
        if growth > 0 and len(biases) == 2:
            first, second = biases
            return (second, first) if second.requires_grad and not first.requires_grad else (first, second)
        biases = [*biases[:i], _joined(torch.add, biases[i], biases[j]), *biases[i + 1 : j], *biases[j + 1 :]]
    return biases[0] if biases else None, None


def _growth(first: Tensor, second: Tensor) -> int:
    """0 if the two joined would be linear in the length, or no larger than one of them. Otherwise higher is worse."""
    _check_alike(first, second)
    own, other = _spanned(first), _spanned(second)
    both = own | other
    return len(both) if _SCORE_DIMS.issubset(both) and len(both) > max(len(own), len(other)) else 0


def _spanned(term: Tensor) -> set[int]:
    """The dimensions along which it varies, counted from the last."""
    return {dim for dim in range(-term.ndim, 0) if term.shape[dim] != 1 and not _is_expanded(term, dim)}


def _is_expanded(term: Tensor, dim: int) -> bool:
    """An expanded leaf is owed a gradient for each element."""
    return term.stride(dim) == 0 and not (term.requires_grad and term.is_leaf)


def _distinct(term: Tensor) -> Tensor:
    return term[tuple([slice(1) if _is_expanded(term, dim) else slice(None) for dim in range(-term.ndim, 0)])]


def _joined(operation: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    _check_alike(first, second)
    joined = operation(_distinct(first), _distinct(second))
    # Expanded again, its shape is checked against the scores. But its gradient would then be filled out.
    return joined if joined.requires_grad else joined.expand(torch.broadcast_tensors(first, second)[0].shape)


def _check_alike(first: Tensor, second: Tensor) -> None:
    sizes = zip(reversed(first.shape), reversed(second.shape), strict=False)
    if first.device != second.device or any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise MaskError(
            f"attn_bias has terms that do not combine: {list(first.shape)} on {first.device} "
            f"and {list(second.shape)} on {second.device}"
        )
