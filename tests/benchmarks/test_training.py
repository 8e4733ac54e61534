import pytest

from benchmarks.records import Options
from benchmarks.training import BATCHES, DOCUMENT_SHARES, Llama, TrainingLine

pytest.importorskip("transformers")

TINY = Llama(32, 32, 4, 2, 1, 64, 200)


@pytest.mark.parametrize("batch", BATCHES)
def test_a_line_checks_times_and_weighs_both_implementations(batch):
    line = TrainingLine(batch, compiled=False, shape=TINY, device="cpu")
    documents = int((line.inputs()["position_ids"] == 0).sum())
    assert documents == (len(DOCUMENT_SHARES) if batch == "packed" else 1)
    rows = list(line.measure(Options(seconds=0.01)))
    assert [row.unit for row in rows] == ["ms", "MiB"]
    assert all(row.ours.kernel == "reference" and row.ratios()["sdpa"] > 0 for row in rows)
