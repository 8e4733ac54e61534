"""Keys of a sequence that none of its queries sees may hold anything: behind a window, or ahead of a diagonal."""

import math

import pytest
import torch

from tests.harness import GPU, Case, check, make_inputs, on_backends, run

QUERIES, KEYS = (150, 533) if GPU else (20, 117)
WINDOW = Case(queries=QUERIES, keys=KEYS, left=41, right=0, heads=2 if GPU else 1)
CASES = {
    "window": WINDOW,
    "window with a bias": WINDOW.but(keys=KEYS + 3, bias="qk"),
    "paged window": WINDOW.but(queries=(QUERIES, 1, 3), keys=(KEYS, 70, 59), cache="paged"),
    "window inside a page": WINDOW.but(queries=(2, 1), keys=(29, 13), left=3, cache="paged"),
    "ahead of the diagonal": WINDOW.but(left=None, top_left=True, offset=5),
}
if GPU:
    CASES |= {f"window at {width}": WINDOW.but(head_dim=width) for width in (128, 256)}
    CASES["large pages"] = CASES["paged window"].but(page_size=256, head_dim=128)


@pytest.mark.parametrize("garbage", [math.nan, math.inf] if GPU else [math.nan])
@on_backends(CASES)
def test_garbage_in_unseen_keys_changes_nothing(case, backend, garbage):
    inputs = make_inputs(case)
    expected = check(case, backend, inputs)
    for sequence, offset in zip(case.sequences, case.offsets, strict=True):
        queries = len(sequence.rows)
        diagonal = offset + (0 if case.top_left else len(sequence.slots) - queries)
        first = 0 if case.left is None else max(diagonal - case.left, 0)
        for cache in (inputs.key, inputs.value):
            cache[:, sequence.slots[:first] + sequence.slots[diagonal + queries :]] = garbage
    torch.testing.assert_close(run(case, backend, inputs), expected)
