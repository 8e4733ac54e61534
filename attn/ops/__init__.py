"""Runs a validated call, in a way that autograd, compilers and transforms understand."""

from attn.ops import batching  # noqa: F401 (registers the vmap rules)
from attn.ops.call import AttentionGradients, Call
from attn.ops.layout import sparing_sms
from attn.ops.routes import backward, forward, is_watched

__all__ = ["AttentionGradients", "Call", "backward", "forward", "is_watched", "sparing_sms"]
