"""Runs a call, in a way that autograd, compilers and transforms understand."""

from attn.ops import batching  # noqa: F401 (registers the vmap rules)
from attn.ops.call import AttentionGradients, Call
from attn.ops.passes import sparing_sms
from attn.ops.routes import backward, forward

__all__ = ["AttentionGradients", "Call", "backward", "forward", "sparing_sms"]
