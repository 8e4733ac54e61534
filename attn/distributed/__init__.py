"""Context parallelism: attention over a sequence that is sharded across the ranks of a process group."""

from attn.distributed._attention import context_parallel_attention
from attn.distributed._sharding import gather_sequence, shard_positions, shard_sequence

__all__ = ["context_parallel_attention", "gather_sequence", "shard_positions", "shard_sequence"]
