import dataclasses
import itertools

import pytest
import torch

import attn
from attn.bias import BlockDiagonalPaddedKeysMask, SequenceMask
from attn.cache import PagedKVCache, TreeAttnMetadata, tree_attention
from attn.cache.tree import construct_full_tree_choices, construct_tree_choices, get_full_tree_size
from tests.cache import plain
from tests.cache.plain import assert_near, random
from tests.harness.case import DEVICE

CHOICES = [(3, 2), (1,), (3,), (3, 0), (3, 2, 1)]
ANCESTRY = torch.tensor([[c == "1" for c in row] for row in "100000 110000 101000 101100 101010 101011".split()])  # noqa: SIM905
LENGTHS, PADDING = [7, 0, 20], 20


def test_metadata():
    tree = TreeAttnMetadata.from_tree_choices(CHOICES, torch.float16)
    assert torch.equal(tree.attention_bias, ANCESTRY.half().log())

    def listed(field):
        return field.tolist() if torch.is_tensor(field) else list(map(listed, field)) if type(field) is list else field

    assert {name: listed(field) for name, field in dataclasses.asdict(tree).items() if name != "attention_bias"} == {
        "tree_choices": [(1,), (3,), (3, 0), (3, 2), (3, 2, 1)],
        "tree_indices": [0, 2, 4, 5, 7, 9],
        "retrieval_indices": [[0, 1, -1, -1], [0, 2, 3, -1], [0, 2, 4, 5]],
        "path_lengths": [2, 3, 4],
        "tree_seq_position_ids": [0, 1, 1, 2, 2, 3],
        "parent_node_indices": [0, 0, 2, 2, 4],
        "child_node_indices": [[0, 1], [0, 0], [2, 3], [0, 0], [4, 4], [0, 0]],
        "num_children_per_node": [2, 0, 2, 0, 1, 0],
        "candidate_idx": [0, 1, 0, 1, 0],
        "num_nodes_per_level": [1, 2, 2, 1],
        "num_nodes_per_level_cpu": [1, 2, 2, 1],
        "num_children_per_node_at_level": [[2], [0, 2], [0, 1], [0]],
        "num_children_per_node_at_level_cpu": [[2], [0, 2], [0, 1], [0]],
        "subtree_sizes": [1, 3, 5, 6],
    }


def test_builders_and_the_cache_of_trees():
    assert construct_tree_choices([2, 1]) == [(0,), (1,), (0, 0), (1, 0)]
    assert len(construct_full_tree_choices(2, 3)) + 1 == get_full_tree_size(3, 3) == 13
    assert TreeAttnMetadata.from_tree_choices([]).retrieval_indices.tolist() == [[0]]
    cached = TreeAttnMetadata.from_tree_choices_cached
    assert cached(CHOICES) is cached([list(path) for path in reversed(CHOICES)]) is not cached(CHOICES, torch.float16)


@pytest.mark.parametrize(
    ("choices", "message"),
    [([(0, 1)], "not its parent"), ([(0,), (0,)], "once"), ([()], "omit the root"), ([(-1,)], "-1"), ([0], "a list")],
)
def test_bad_trees(choices, message):
    with pytest.raises(ValueError, match=message):
        TreeAttnMetadata.from_tree_choices(choices)


@pytest.mark.parametrize(
    "build",
    [
        lambda: construct_full_tree_choices(16, 8),
        lambda: construct_full_tree_choices(10**12, 1),
        lambda: construct_tree_choices([2, 10**12]),
        lambda: construct_tree_choices(itertools.repeat(1)),
        lambda: get_full_tree_size(10**12, 2),
        lambda: TreeAttnMetadata.from_tree_choices((n,) for n in itertools.count()),
        lambda: TreeAttnMetadata.from_tree_choices_cached([itertools.repeat(0)]),
        lambda: TreeAttnMetadata.from_tree_choices([(2**63,)]),
    ],
)
def test_a_tree_too_large_to_hold_is_refused(build):
    with pytest.raises(ValueError, match=r"at most|may have 8192 nodes"):
        build()


def test_a_tree_ends_at_a_level_with_no_nodes():
    assert construct_tree_choices([2, 0, 10**12]) == [(0,), (1,)]


def tensors(queries=6, device=DEVICE):
    spec_k, spec_v = random(2, 3, 6, 2, 16, device=device, seed=1)
    cache_k, cache_v = random(2, 3, PADDING, 2, 16, device=device, seed=2)
    for row, length in enumerate(LENGTHS):
        cache_k[row, length:] = cache_v[row, length:] = torch.nan
    return random(3, queries, 4, 16, device=device), spec_k, spec_v, cache_k, cache_v


def expected(q, spec_k, spec_v, cache_k, cache_v):
    rows = []
    for row, length in enumerate(LENGTHS):
        keys, values = (torch.cat([old[row, :length], new[row]]) for old, new in ((cache_k, spec_k), (cache_v, spec_v)))
        visible = torch.cat([torch.ones(6, length, dtype=torch.bool), ANCESTRY], 1)[-q.shape[1] :]
        rows.append(plain.attention(q[row], keys, values, visible))
    return torch.stack(rows)


def biases(queries=6, device=DEVICE):
    drafts = TreeAttnMetadata.from_tree_choices(CHOICES, device=device).attention_bias[-queries:]
    return drafts, BlockDiagonalPaddedKeysMask.from_seqlens([queries] * 3, PADDING, LENGTHS, device=device)


@pytest.mark.parametrize("queries", [6, 2])
def test_padded_cache(queries):
    given = tensors(queries)
    assert_near(tree_attention(*given, *biases(queries)), expected(*given))


@pytest.mark.parametrize("kind", ["padded", "with a term", "from tensors", "quantized", "compiled"])
def test_a_head_major_cache_is_read_where_it_lies(kind):
    *drafts, cache_k, cache_v = tensors()
    caches, (tree, mask) = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (cache_k, cache_v)], biases()
    run = tree_attention
    if kind == "with a term":
        mask = mask + torch.zeros(3 * PADDING, device=DEVICE)
    elif kind == "from tensors":
        keys = {"key_starts": mask.k_seqinfo.seqstart[:-1], "key_lengths": mask.k_seqinfo.seqlen}
        mask = SequenceMask(cu_seqlens_q=mask.q_seqinfo.seqstart, **keys)
    elif kind == "quantized":
        caches = [attn.QuantizedKV.quantize(x, "int8") for x in caches]
        caches = [x.map_rows(lambda rows: rows.transpose(1, 2).contiguous().transpose(1, 2)) for x in caches]
        cache_k, cache_v = (x.dequantize() for x in caches)
    elif kind == "compiled":
        torch.compiler.reset()
        run = torch.compile(tree_attention, fullgraph=True, backend="aot_eager")
    assert_near(run(*drafts, *caches, tree, mask), expected(*drafts, cache_k, cache_v))


@pytest.mark.parametrize("shared", [False, True], ids=["head-major", "expanded"])
def test_scratch_does_not_grow_with_the_cache(shared):
    cache, drafts = torch.zeros(2, 4, 8192, 64).transpose(1, 2), random(2, 2, 4, 64)
    cache = cache[:1].expand(2, -1, -1, -1) if shared else cache
    mask = BlockDiagonalPaddedKeysMask.from_seqlens([2, 2], 8192, [10, 10], device="cpu")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tree_attention(drafts, drafts, drafts, cache, cache, torch.zeros(2, 2), mask)
    assert max(event.nbytes() for event in profile.kineto_results.events()) < 1 << 20


@pytest.mark.parametrize("counts", [[1, 1, 1], [5, 7, 6], [6, 6, 2]])
@pytest.mark.parametrize("kind", ["cache", "padded cache", "xformers", "tensors", "compiled"])
def test_a_prefix_mask_for_other_counts(kind, counts):
    *drafts, cache_k, cache_v = tensors()
    if "cache" in kind:
        cache = PagedKVCache(layers=1, kv_heads=2, head_dim=16, pages=8, device=DEVICE)
        queries, (cache_k, cache_v) = {cache.allocate(): count for count in counts}, cache[0]
        mask = cache.prefix_mask(queries, pad_sequences=4 if kind == "padded cache" else None)
    else:
        mask = BlockDiagonalPaddedKeysMask.from_seqlens(counts, PADDING, LENGTHS, device=DEVICE)
    if kind in ("tensors", "compiled"):
        keys = {"key_starts": mask.k_seqinfo.seqstart[:-1], "key_lengths": mask.k_seqinfo.seqlen}
        mask = SequenceMask(cu_seqlens_q=mask.q_seqinfo.seqstart, **keys)
    given = *drafts, cache_k, cache_v, biases()[0], mask
    if kind == "compiled":
        torch.compiler.reset()
        assert torch.compile(tree_attention, fullgraph=True, backend="aot_eager")(*given).isnan().all()
    elif kind == "tensors" and cache_k.is_cuda:
        assert tree_attention(*given).isnan().all()
    else:
        with pytest.raises(ValueError, match=r"6 drafts for each sequence|query has 18"):
            tree_attention(*given)


def test_groups_with_expanded_heads():
    q, *rest = given = tensors(device="cpu")
    grouped = q.unflatten(2, (2, 2)), *(x.unsqueeze(3).expand(-1, -1, 2, 2, -1) for x in rest)
    assert_near(tree_attention(*grouped, *biases(device="cpu")).flatten(2, 3), expected(*given))


def test_batched_prefix_and_score_options():
    q, spec_k, spec_v, cache_k, cache_v = given = tensors(device="cpu")
    drafts, lengths = biases(device="cpu")[0], torch.tensor(LENGTHS, dtype=torch.int32)
    options = {"scale": 0.4, "softcap": 2.0, "sinks": random(4)}
    cached = (torch.arange(PADDING) < lengths.view(3, 1, 1, 1)).expand(3, 1, 6, PADDING)
    keep = torch.cat([cached, ANCESTRY.expand(3, 1, 6, 6)], -1)
    keys, values = (torch.cat(parts, 1).nan_to_num() for parts in ((cache_k, spec_k), (cache_v, spec_v)))
    out = tree_attention(*given, drafts, SequenceMask(key_lengths=lengths), **options)
    assert_near(out, attn.memory_efficient_attention(q, keys, values, keep, **options))


def test_paged_cache():
    q, spec_k, spec_v, cache_k, cache_v = given = tensors()
    cache = PagedKVCache(layers=1, kv_heads=2, head_dim=16, pages=8, page_size=4, device=DEVICE)
    sequences = [cache.allocate() for _ in LENGTHS]
    for sequence, length, keys, values in zip(sequences, LENGTHS, cache_k, cache_v, strict=True):
        cache.append(0, keys[:length], values[:length], cache.reserve({sequence: length}))
    prefix = cache.prefix_mask(dict.fromkeys(sequences, 6))
    assert_near(tree_attention(q, spec_k, spec_v, *cache[0], biases()[0], prefix), expected(*given))


def test_xformers_fp8_cache():
    *drafts, cache_k, cache_v = tensors(device="cpu")
    codes = [cache.to(torch.float8_e4m3fn) for cache in (cache_k, cache_v)]
    halves = random(2, 3, PADDING, 2, 2, dtype=torch.float16)
    decoded = [x.float() * pair[..., :1] + pair[..., 1:] for x, pair in zip(codes, halves, strict=True)]
    rows, words = [x.view(torch.uint8) for x in codes], tuple(halves.view(torch.int32).flatten(1))
    out = tree_attention(*drafts, *rows, *biases(device="cpu"), quantized_kv_scales=words)
    assert_near(out, expected(*drafts, *decoded))
    with pytest.raises(ValueError, match="a word for each row"):
        tree_attention(*drafts, *rows, *biases(device="cpu"), quantized_kv_scales=(words[0], words[1][1:]))
