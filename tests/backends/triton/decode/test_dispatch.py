import pytest
import torch

import attn

LENGTHS = torch.zeros(2, dtype=torch.int32, device="meta")


def explained(target="sm_80", queries=1, keys=4096, kv_heads=8, head_dim=128, grad=False, **options):
    query = torch.empty(2, queries, 32, head_dim, dtype=torch.bfloat16, device="meta", requires_grad=grad)
    key = torch.empty(2, keys, kv_heads, head_dim, dtype=torch.bfloat16, device="meta")
    return attn.explain(query, key, key[..., :512], target=target, **options)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "split_k"),
        ({"target": "sm_90", "queries": 16}, "split_k"),
        ({"target": "gfx942"}, "split_k"),
        ({"target": "cpu"}, "reference"),
        ({"queries": 17}, "cuda_tiled"),
        ({"queries": 64, "attn_bias": attn.bias.SequenceMask(key_lengths=LENGTHS)}, "split_k"),
        ({"keys": 128}, "split_k"),
        ({"keys": 128, "kv_heads": 32}, "cuda_tiled"),
        ({"keys": 128, "kv_heads": 32, "batch_invariant": True}, "split_k"),
        ({"target": "sm_90", "queries": 17, "batch_invariant": True}, "triton_tiled"),
        ({"head_dim": 576, "queries": 1000}, "split_k"),
        ({"head_dim": 640}, "reference"),
        ({"grad": True}, "cuda_tiled"),
        ({"p": 0.1}, "cuda_tiled"),
    ],
)
def test_table(options, backend):
    assert explained(**options).forward == backend
