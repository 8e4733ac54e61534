"""The kernels that real launches pick, compiled for each AMD target.

ATTN_COMPILE_ALL=1 tries every table entry, and `pytest -rP` then shows each kernel's registers and spills.
"""

import functools
import os
import re

import pytest
import torch

from attn.backends.triton.tiled import TILED
from attn.core.target import Target, target_named
from tests.backends.triton.rocm_qr.assembly import flights
from tests.backends.triton.rocm_qr.launches import Launch, launches
from tests.backends.triton_compile import SHARED_MEMORY, compile_for, has_tuned_compiler

pytest.importorskip("triton")

from attn.backends.triton.rocm_qr.tables import GFX9, tiles_for

qr, tiled, split = (functools.partial(Launch, name) for name in ("rocm_qr", "triton_tiled", "split_k"))
SCORED = "gqa packed bias32 keep scores"
CACHED = "gqa packed paged"

# One for each tile that gfx942 has.
PREFETCHING = [*map(qr, (96, 128, 256, 512)), *(qr(head_dim, "bias") for head_dim in (128, 256, 512))]
QUICK = {
    "gfx90a": [qr(128, "gqa packed", torch.float16), tiled(64), split(128, "gqa")],
    "gfx942": [*PREFETCHING, tiled(128, "dropout"), tiled(256), tiled(72, "int8"), split(128, CACHED)],
    "gfx950": [qr(128), qr(192, SCORED), tiled(64, "", torch.float32), split(128, f"{CACHED} fp8_e4m3")],
    "gfx1100": [qr(128), tiled(64, "", torch.float16), split(128, "gqa")],
    "gfx1201": [qr(256), tiled(128), split(64)],
    "gfx1250": [qr(128), tiled(64), split(128, "gqa")],
}
ALL = [
    *(qr(head_dim) for head_dim in (96, 128, 192, 256, 384, 512)),
    *(qr(head_dim, "gqa packed", torch.float16) for head_dim in (80, 120, 224, 448)),
    *(qr(head_dim, f"{SCORED} {layout}") for head_dim in (128, 256, 512) for layout in ("", "unaligned huge")),
    *(tiled(head_dim) for head_dim in (64, 128, 256, 512)),
    *(tiled(head_dim, "gqa packed", torch.float16) for head_dim in (40, 128)),
    *(tiled(head_dim, "", torch.float32) for head_dim in (64, 512)),
    *(tiled(head_dim, f"{SCORED} paged dropout unaligned huge") for head_dim in (128, 512)),
    *(tiled(head_dim, f"{SCORED} paged dropout unaligned huge", torch.float32) for head_dim in (64, 512)),
    *(tiled(head_dim, f"{CACHED} {codes}") for head_dim, codes in ((128, "int4"), (256, "fp8_e4m3"))),
    *(split(head_dim, f"{CACHED} huge") for head_dim in (64, 128, 256, 512)),
    *(split(128, f"{CACHED} {codes}") for codes in ("int4", "int8", "fp8_e4m3")),
    *(split(head_dim, f"{SCORED} paged tree") for head_dim in (128, 512)),
    split(256, "gqa unaligned"),
    split(128, "gqa", torch.float32),
]
NEVER_SPILL = ("gfx942", "gfx950")
FEW_SPILLS = 48  # registers, for the other targets' quick lists. Their full lists are printed, not bounded.
COMPILE_ALL = os.environ.get("ATTN_COMPILE_ALL") == "1"


@functools.cache
def compiled(target, *wanted):
    for refusal in TILED.machine_refusals(Target("rocm", target)):
        pytest.skip(refusal.reason)
    return compile_for(target, launches, wanted)


def spilled_registers(kernel):
    return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.assembly)[1])


def matrix_instruction(target, kernel):
    """None where a kernel has no matrix product, or the target no instruction for it."""
    if kernel.name in ("combine_kernel", "bad_rows_kernel") or (
        "float32" in kernel.label and target in ("gfx1100", "gfx1201")
    ):
        return None
    return "v_mfma" if target.startswith("gfx9") else "v_wmma"


@pytest.mark.slow
@pytest.mark.parametrize("target", QUICK)
def test_kernels_fit_the_target_and_use_its_matrix_cores(target):
    wanted = ALL if COMPILE_ALL else QUICK[target]
    kernels = compiled(target, *wanted)
    for kernel in kernels:
        print(f"{target} {kernel}, {spilled_registers(kernel)} registers spilled")

    assert {kernel.label for kernel in kernels} == set(map(str, wanted))
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        if target in NEVER_SPILL:
            # Triton 3.7 spills one register of the widest tile, but not to memory.
            assert (spilled_registers(kernel) if has_tuned_compiler() else kernel.spilled) == 0, kernel
        elif not COMPILE_ALL:
            assert spilled_registers(kernel) <= FEW_SPILLS, kernel
        if instruction := matrix_instruction(target, kernel):
            assert instruction in kernel.assembly, kernel
            assert "xf32" not in kernel.assembly, f"float32 loses precision in {kernel}"


def test_every_gfx942_tile_is_checked_for_its_prefetch():
    checked = {tiles_for(target_named("gfx942"), launch.head_dim, not launch.features) for launch in PREFETCHING}
    assert checked == {tiles for entry in GFX9.values() for tiles in entry}


def loads_fly_under_the_softmax(kernel, tensor):
    """Whether all of them do, both in the loop over inner tiles and in the one over edges."""
    loops = flights(kernel.assembly, tensor)
    assert len(loops) == 2, f"found {len(loops)} loops with a softmax in {kernel}"
    assert all(loop.issued for loop in loops), f"found no load of {tensor} in {kernel}"
    return all(loop.in_flight == loop.issued for loop in loops)


@pytest.mark.slow
@pytest.mark.parametrize("launch", PREFETCHING, ids=str)
def test_v_and_the_next_k_are_in_flight_during_the_softmax(launch):
    [kernel] = [kernel for kernel in compiled("gfx942", *QUICK["gfx942"]) if kernel.label == str(launch)]
    assert loads_fly_under_the_softmax(kernel, "K")
    assert loads_fly_under_the_softmax(kernel, "V")


@pytest.mark.slow
def test_the_same_check_fails_with_prefetch_off():
    controls = [launch._replace(features=f"{launch.features} no_prefetch") for launch in PREFETCHING]
    kernels = compiled("gfx942", *controls)
    assert len(kernels) == len(controls)
    for kernel in kernels:
        assert not loads_fly_under_the_softmax(kernel, "K"), kernel
        assert [loop.in_flight for loop in flights(kernel.assembly, "K")] == [0, 0], kernel


def test_nvidia_compiles_it_with_none_of_amds_options():
    for kernel in compile_for("sm_86", launches, [qr(512, "bias")]):
        assert kernel.shared <= SHARED_MEMORY["sm_86"], kernel
        assert "mma.sync" in kernel.assembly, kernel
