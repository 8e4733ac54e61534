"""`xformers.ops.tree_attention`."""

from attn.cache import tree_attention
from attn.cache.tree import TreeAttnMetadata, construct_full_tree_choices, construct_tree_choices, get_full_tree_size
