"""Tables that only the device knows, and that no mask class would build: compared with the reference backend."""

import pytest
import torch

from attn.backends.reference import REFERENCE
from attn.backends.triton.tiled import TILED
from attn.core.mask import MaskSpec
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from tests.backends.triton_compile import run_on
from tests.harness import DEVICE

pytest.importorskip("triton")

ROWS, COLUMNS, PAGE_SIZE = 70, 96, 16
HUGE = 2**31 - 1
MASKS = {
    "rows after every sequence": dict(q_starts=[0, 9, 9, 66], k_starts=[75, 0, 5], k_ends=[88, 3, 72], right=0),
    "bounds that the host understates": dict(q_starts=[0, 70], k_starts=[0], k_ends=[96], max_q=1, max_k=1),
    "huge offsets": dict(
        q_starts=[0, 20, 70], k_starts=[9, 30], k_lengths=[87, 66], offsets=[HUGE, -HUGE], keys_overlap=True, right=0
    ),
    "band that holds no key": dict(q_starts=[0, 70], k_starts=[0], k_ends=[96], left=-3, right=0),
    "repeated pages": dict(
        q_starts=[0, 9, 70], k_lengths=[44, 64], block_tables=[[1, 1, 3, -7], [1, 2, 0, 2]], page_size=PAGE_SIZE
    ),
}


def on_device(fields):
    tables = {name: value for name, value in fields.items() if isinstance(value, list)}
    return fields | {name: torch.tensor(value, dtype=torch.int32, device=DEVICE) for name, value in tables.items()}


def both_passes(backend, problem, dout):
    def unwritten(like):
        return torch.full_like(like, torch.nan)

    per_row = dout[..., 0].permute(0, 2, 3, 1).contiguous()
    outputs = Outputs(unwritten(dout), unwritten(per_row))
    gradients = Gradients(*map(unwritten, (*problem[:3], per_row)))
    run_on(backend, problem, outputs)
    run_on(backend, problem, outputs, OutputGradients(dout), gradients)
    return outputs._asdict() | gradients._asdict()


@pytest.mark.parametrize("name", MASKS)
def test_every_element_is_written_and_right(name):
    mask = MaskSpec(**on_device(MASKS[name]))
    generator = torch.Generator(DEVICE).manual_seed(0)
    query, dout = torch.randn(2, 1, ROWS, 1, 1, 16, generator=generator, device=DEVICE)
    slots = (COLUMNS // PAGE_SIZE, PAGE_SIZE) if mask.paged else (1, COLUMNS)
    key, value = torch.randn(2, *slots, 1, 1, 16, generator=generator, device=DEVICE)
    problem = Problem(query, key, value, mask, scale=0.25)

    results, expected = (both_passes(backend, problem, dout) for backend in (TILED, REFERENCE))
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=2e-5)
