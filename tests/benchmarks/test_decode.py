"""The decode lines' calls and their check. Timing them needs a GPU."""

import pytest

from benchmarks import decode
from benchmarks.decode_calls import make_caches, ours


def small(batch):
    return batch._replace(lengths=(48, 32 if batch.ragged else 48), queries=batch.queries and (1, 20))


BATCHES = {small(line.batch): line.name for line in decode.LINES}


@pytest.mark.parametrize("batch", BATCHES, ids=BATCHES.values())
def test_the_check_passes_the_right_result_alone(batch):
    caches = make_caches(batch, "cpu")
    out = ours("reference", caches).call()
    assert decode.check(out, caches) < 0.01
    with pytest.raises(AssertionError, match="is off by"):
        decode.check(out.flip(2), caches)
