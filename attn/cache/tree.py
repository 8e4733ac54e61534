"""Trees of draft tokens for speculative decoding, and the index tensors that describe one."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attn.cache import _checks as checks
from attn.core.mask import MAX_LENGTH

__all__ = ["TreeAttnMetadata", "construct_full_tree_choices", "construct_tree_choices", "get_full_tree_size"]

Path = tuple[int, ...]

# A tree's bias is square: 256 MB in float32 for this many nodes.
MAX_NODES, MAX_DEPTH = 8192, 1024


@dataclass
class TreeAttnMetadata:
    """A tree of n nodes. Node 0 is the root, and the others follow by depth and then by path.

    A node's path lists the candidates taken on the way to it: (1, 0) is the best guess after the second-best.

    The fields are those of xformers. The rows of `retrieval_indices` and `path_lengths` are sorted by path, which may
    not be xformers' order, and a lone root counts as a leaf.
    """

    tree_choices: Sequence[Path]  # the paths of nodes 1 to n - 1
    attention_bias: Tensor  # [n, n]: 0 for a node itself and its ancestors, else -inf
    tree_indices: Tensor  # [n]: the node's place when every level's candidates are laid end to end
    retrieval_indices: Tensor  # [leaves, levels]: the nodes from the root to each leaf, by path, padded with -1
    path_lengths: list[int]  # of those rows
    tree_seq_position_ids: Tensor  # [n]: depth
    parent_node_indices: Tensor  # [n - 1]
    child_node_indices: Tensor  # [n, most children]: node numbers less 1, padded with the last; 0 for a leaf
    num_children_per_node: Tensor  # [n]
    candidate_idx: Tensor  # [n - 1]: rank among siblings
    num_nodes_per_level: Tensor  # [levels]
    num_nodes_per_level_cpu: Tensor
    num_children_per_node_at_level: list[Tensor]
    num_children_per_node_at_level_cpu: list[Tensor]
    subtree_sizes: list[int]  # the nodes down to each level

    @classmethod
    def from_tree_choices(
        cls,
        tree_choices: Iterable[Sequence[int]],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "TreeAttnMetadata":
        """Builds a tree from the path of every node but the root, in any order. `dtype` is that of the bias."""
        paths = _sorted_paths(tree_choices)
        number = {path: node for node, path in enumerate(paths)}
        parents = [number[path[:-1]] for path in paths[1:]]
        children: list[list[int]] = [[] for _ in paths]
        ranks, lineages = [], [[0]]
        for node, parent in enumerate(parents, 1):
            ranks.append(len(children[parent]))
            children[parent].append(node)
            lineages.append([*lineages[parent], node])

        levels = [list(level) for _, level in itertools.groupby(paths, len)]
        level_sizes = [len(level) for level in levels]
        places = [0]
        for level in levels[1:]:
            first = max(places) + 1
            places += [first + path[-1] for path in level]

        branches = sorted(lineage for lineage, below in zip(lineages, children, strict=True) if not below)
        child_counts = [len(below) for below in children]
        bias = torch.full((len(paths), len(paths)), -math.inf, dtype=dtype, device="cpu")
        for node, lineage in enumerate(lineages):
            bias[node, lineage] = 0

        indices = functools.partial(torch.tensor, dtype=torch.int64, device=device)
        counts = indices(child_counts)
        # Siblings have consecutive numbers.
        first_child, last_child = (indices([[below[end] - 1 if below else 0] for below in children]) for end in (0, -1))
        child_rows = (first_child + indices(range(max(1, *child_counts)))).clamp_(max=last_child)
        return cls(
            tree_choices=paths[1:],
            attention_bias=bias.to(counts.device),
            tree_indices=indices(places),
            retrieval_indices=indices([branch + [-1] * (len(levels) - len(branch)) for branch in branches]),
            path_lengths=[len(branch) for branch in branches],
            tree_seq_position_ids=indices([len(path) for path in paths], dtype=torch.int32),
            parent_node_indices=indices(parents),
            child_node_indices=child_rows,
            num_children_per_node=counts,
            candidate_idx=indices(ranks),
            num_nodes_per_level=indices(level_sizes),
            num_nodes_per_level_cpu=indices(level_sizes, device="cpu"),
            num_children_per_node_at_level=list(counts.split(level_sizes)),
            num_children_per_node_at_level_cpu=list(indices(child_counts, device="cpu").split(level_sizes)),
            subtree_sizes=list(itertools.accumulate(level_sizes)),
        )

    @classmethod
    def from_tree_choices_cached(
        cls,
        tree_choices: Iterable[Sequence[int]],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "TreeAttnMetadata":
        """Returns the same object for the same tree, so leave its tensors unchanged."""
        like = torch.empty(0, dtype=dtype, device=device)  # resolves the defaults, which may differ next time
        return _cached(tuple(_sorted_paths(tree_choices)[1:]), like.dtype, like.device)


_cached = functools.lru_cache(maxsize=64)(TreeAttnMetadata.from_tree_choices)


def _sorted_paths(tree_choices: Iterable[Sequence[int]]) -> list[Path]:
    """With the root's first."""
    paths: set[Path] = {()}
    for choice in checks.listed("tree_choices", tree_choices, MAX_NODES - 1):
        path = tuple(checks.integers("a path in tree_choices", choice, MAX_DEPTH, MAX_LENGTH))
        if path in paths:
            raise ValueError(f"tree_choices must list each node once and omit the root, but has {path} too often")
        paths.add(path)
    ordered = sorted(paths, key=lambda path: (len(path), path))
    for path in ordered:
        if path[:-1] not in paths:
            raise ValueError(f"tree_choices has {path} but not its parent {path[:-1]}")
    return ordered


def construct_tree_choices(branching: Sequence[int]) -> list[Path]:
    """Every path of a tree whose nodes at depth d have `branching[d]` children each."""
    paths: list[Path] = []
    level: list[Path] = [()]
    for depth, fan in enumerate(checks.integers("branching", branching, MAX_DEPTH), 1):
        if (nodes := 1 + len(paths) + len(level) * fan) > MAX_NODES:
            raise ValueError(f"a tree may have {MAX_NODES} nodes, but this one has {nodes} down to depth {depth}")
        level = [(*path, candidate) for path in level for candidate in range(fan)]
        paths += level
    return paths


def construct_full_tree_choices(tree_depth: int, branching: int) -> list[Path]:
    """Every path of a tree with `tree_depth` levels below its root."""
    return construct_tree_choices([branching] * checks.integer("tree_depth", tree_depth, 0, MAX_DEPTH))


def get_full_tree_size(tree_depth: int, branching: int) -> int:
    """The nodes in `tree_depth` levels. As in xformers, the root's level counts here."""
    fan = checks.integer("branching", branching, 0, MAX_LENGTH)
    return sum(fan**level for level in range(checks.integer("tree_depth", tree_depth, 0, MAX_DEPTH + 1)))
