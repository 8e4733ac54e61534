"""Attention written out, in xformers' layouts."""

import torch


def plain_attention(query, key, value, bias=0.0, scale=None):
    query, key, value = (x.movedim(1, -2) for x in (query, key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale) + bias
    return (scores.softmax(-1) @ value).movedim(-2, 1)


def band(length, left=None):
    """A causal mask to add, which sees `left` keys before the diagonal."""
    return torch.ones(length, length).tril().triu(-length if left is None else -left).log()
