import pytest
import torch

from attn.core import lost_writes
from attn.core.lost_writes import Cause, raise_pending
from tests.cache.plain import synchronize
from tests.harness.case import DEVICE


def test_notes_last_until_they_are_raised_once():
    flags = torch.tensor([[False, False], [False, True]], device=DEVICE)
    lost_writes._note(Cause.SLOT, flags[0])
    synchronize()
    raise_pending()
    for cause, lost in ((Cause.NAN, flags), (Cause.NAN, flags[0]), (Cause.SCALE, flags[1, 1])):
        lost_writes._note(cause, lost)
    synchronize()
    with pytest.raises(ValueError, match=r"was lost: a fixed scale .*; a token holds NaN"):
        raise_pending()
    raise_pending()


@pytest.mark.gpu
def test_a_report_from_a_gpu_does_not_wait_and_is_replayed():
    lost = torch.zeros(3, dtype=torch.bool, device="cuda")
    lost_writes.notes()
    torch.cuda.set_sync_debug_mode("error")
    try:
        lost_writes.report(Cause.NAN, lost)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lost_writes.report(Cause.NAN, lost)
    raise_pending()
    lost[1] = True
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="holds NaN"):
        raise_pending()
