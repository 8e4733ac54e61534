"""What one GPU can show: a NCCL group of one rank, and two ranks that share the GPU through Gloo."""

import pytest
import torch
import torch.distributed as dist

from attn.distributed._link import Link, Shift
from tests.distributed.cases import check_on_ranks
from tests.distributed.ranks import LOOPBACK, Ranks
from tests.harness import Case

pytestmark = pytest.mark.gpu
CAUSAL = Case(queries=2053, right=0, head_dim=128)


def test_one_rank_on_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for strategy in ("ring", "ulysses"):
            check_on_ranks(None, CAUSAL, strategy, device="cuda", spare_sms=8)
        sent = tuple(torch.randn(2, 3, 4096, 2, 128, device="cuda")[:, :, :1000])
        torch.testing.assert_close(Link(None).post([Shift(1, sent, 1000)])(), [sent], atol=0, rtol=0)
    finally:
        dist.destroy_process_group()


def test_two_ranks_on_gloo(tmp_path):
    ranks = Ranks(2, tmp_path)
    try:
        for strategy in ("ring", "ulysses"):
            ranks.run(2, check_on_ranks, CAUSAL, strategy, "zigzag", "cuda")
    finally:
        ranks.close()
