import pytest
import torch

from attn.core.target import Target
from benchmarks import hardware
from benchmarks.attempts import Refused
from benchmarks.peers import PEERS, sdpa
from benchmarks.workload import Workload, make_inputs


@pytest.mark.parametrize(
    ("target", "gpu", "dtype", "kernels"),
    [
        ("sm_90", (9, 0), torch.bfloat16, ["cudnn", "fa2", "efficient", "sdpa"]),
        ("sm_86", (8, 6), torch.bfloat16, ["cudnn", "fa2", "efficient", "sdpa"]),
        ("sm_86", (9, 0), torch.bfloat16, ["fa2", "efficient"]),
        ("sm_75", (7, 5), torch.float16, ["efficient", "sdpa"]),
        ("sm_75", (9, 0), torch.float16, ["efficient"]),
    ],
)
def test_a_card_gets_the_dtype_and_the_peers_that_it_can_run(monkeypatch, target, gpu, dtype, kernels):
    monkeypatch.setattr(hardware, "card", lambda device: Target("cuda", target))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)
    monkeypatch.setattr(sdpa, "_chosen_kernel", lambda *_, **__: "")
    inputs, willing = make_inputs(Workload(1, 8, 1, 8, device="cpu")), []
    for name in PEERS if target != "sm_90" and gpu == (9, 0) else sdpa.KERNELS:
        try:
            PEERS[name](inputs, "forward")
            willing.append(name)
        except Refused as refusal:
            assert target in str(refusal)
    assert (inputs.query.dtype, willing) == (dtype, kernels)
