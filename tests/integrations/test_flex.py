"""`attn.flex_attention` against what torch's kernels compute: listed blocks, with `mask_mod` in the partial ones."""

import inspect
import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask

from attn import flex_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH = 70


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE).requires_grad_()


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def causal(b, h, i, j):
    return i >= j


def grid(batch=2, heads=4):
    return torch.meshgrid(*[torch.arange(n, device=DEVICE) for n in (batch, heads, LENGTH, LENGTH)], indexing="ij")


def textbook(query, key, value, keep, score_mod=lambda s, *_: s):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = score_mod(query @ key.mT / 4, *grid()).masked_fill(~keep, -math.inf)
    weights = scores.masked_fill(~keep.any(-1, keepdim=True), 0).softmax(-1) * keep
    return weights @ value, scores


def assert_same(found, expected, *leaves):
    results = [(out, *(torch.autograd.grad(out.square().sum(), leaves) if leaves else ())) for out in (found, expected)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


@pytest.fixture
def qkv():
    return random(3, 2, 4, LENGTH, 16).detach().unbind()


def test_it_has_torchs_signature():
    ours, torchs = (inspect.signature(each).parameters.values() for each in (flex_attention, flex.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in torchs]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_it_gives_what_torch_gives(qkv):
    mask = create_block_mask(causal, None, None, LENGTH, LENGTH, DEVICE, 32)
    with torch.no_grad():
        ours, torchs = (
            each(*qkv, lambda s, b, h, i, j: s.tanh() + h, mask, 0.3) for each in (flex_attention, flex.flex_attention)
        )
    assert_same(ours, torchs)
    assert ours.stride() == torchs.stride()


@pytest.mark.parametrize("block_size", [32, (16, 48), 8, 512])
def test_a_pattern_and_a_table_are_trained(block_size):
    query, key, table = random(2, 4, LENGTH, 16), random(1, 2, LENGTH, 16), random(4, 9)
    documents = torch.stack([torch.arange(LENGTH) // 50, torch.arange(LENGTH) // 9]).to(DEVICE)
    rule = and_masks(causal, lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (i > 0))

    def relative(s, b, h, i, j):
        return s + table[h, (i - j).clamp(0, 8)]

    mask = create_block_mask(rule, 2, None, LENGTH, LENGTH, DEVICE, block_size)
    out = flex_attention(query, key, key, relative, mask, enable_gqa=True)
    assert out.is_contiguous()
    assert_same(out, textbook(query, key, key, rule(*grid()), relative)[0], query, key, table)


def test_the_lists_decide_outside_the_partial_blocks(qkv):
    partial = ints([[[1, 1, 0]]]), ints([[[[0, 9, 9], [1, 9, 9], [9, 9, 9]]]]) % 3
    full = ints([[[1, 0, 2]]]), ints([[[[2, 0, 0], [0, 0, 0], [1, 0, 2]]]])
    b, h, i, j = grid()
    on_diagonal = (i // 32 == j // 32) & (i < 64)
    in_full = ((i < 32) & (j >= 64)) | ((i >= 64) & (j < 64))
    sizes = {"BLOCK_SIZE": 32, "seq_lengths": (LENGTH, LENGTH)}
    mask = BlockMask.from_kv_blocks(*partial, *full, mask_mod=lambda b, h, i, j: i >= j + b + h, **sizes)
    assert_same(flex_attention(*qkv, block_mask=mask), textbook(*qkv, (on_diagonal & (i >= j + b + h)) | in_full)[0])
    mask = BlockMask.from_kv_blocks(*partial, **sizes)
    assert_same(flex_attention(*qkv, block_mask=mask), textbook(*qkv, on_diagonal)[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_captured_tensors_may_change_between_calls(qkv, compiled):
    torch.compiler.reset()
    run = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if compiled else flex_attention
    period = ints([2, 3])

    def dilated(b, h, i, j):
        return (i - j) % period[b] == 0

    mask = create_block_mask(dilated, 2, None, LENGTH, LENGTH, DEVICE, 48)
    for _ in range(2):
        assert_same(run(*qkv, block_mask=mask), textbook(*qkv, dilated(*grid()))[0])
        period.data.add_(2)  # which autograd does not hear of


def test_a_mask_mod_may_write_to_its_arguments(qkv):
    def ahead(b, h, i, j):
        i += 5
        return i >= j

    def by_row(score, b, h, i, j):
        return score / (i + 1)

    block_mask = create_block_mask(ahead, None, None, LENGTH, LENGTH, DEVICE, BLOCK_SIZE=32)
    _, _, i, j = grid()
    assert_same(flex_attention(*qkv, by_row, block_mask), textbook(*qkv, i + 5 >= j, by_row)[0])


def test_a_sliced_mask_decodes(qkv):
    query, key, value = qkv
    whole, position = create_block_mask(causal, None, None, LENGTH, LENGTH, DEVICE, 32), ints(40)
    step = whole[:, :, position.view(1) // 32]
    step.seq_lengths = 1, LENGTH
    step.mask_mod = lambda b, h, i, j: causal(b, h, i + position, j)
    assert_same(
        flex_attention(query[:, :, 40:41], key, value, None, step), textbook(*qkv, causal(*grid()))[0][:, :, 40:41]
    )


def test_it_returns_the_lse_and_the_highest_scores(qkv):
    def after(b, h, i, j):
        return i > j

    def filled(s, b, h, i, j):
        return torch.where(i == 5, -1e38, s)

    mask = create_block_mask(after, None, None, LENGTH, LENGTH, DEVICE, 32)
    scores = textbook(*qkv, after(*grid()), filled)[1]
    _, aux = flex_attention(*qkv, filled, mask, return_aux=AuxRequest(lse=True, max_scores=True))
    assert_same(aux.lse, scores.logsumexp(-1))
    assert_same(aux.max_scores, scores.amax(-1))
    assert_same(flex_attention(*qkv, filled, mask, return_lse=True)[1], aux.lse)
    assert flex_attention(*qkv, return_aux=AuxRequest())[1] == (None, None)


def test_bad_arguments_are_named(qkv):
    query, key, value = qkv
    for arguments, options, message in [
        ((query[0], key, value), {}, r"query must be \[B, H, M, K\]"),
        ((query, key[:, :2], value[:, :2]), {}, "enable_gqa=True"),
        (qkv, {"return_lse": True, "return_aux": AuxRequest()}, "not both"),
        (qkv, {"block_mask": causal}, "must be torch's BlockMask"),
        (qkv, {"block_mask": create_block_mask(causal, None, None, 64, LENGTH, DEVICE)}, "is for the lengths"),
        (qkv, {"block_mask": create_block_mask(causal, 3, None, LENGTH, LENGTH, DEVICE)}, r"has lists for \[3, 1, 1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            flex_attention(*arguments, **options)
