"""`xformers.ops.rope_padded`."""

from attn.cache import rope_padded
