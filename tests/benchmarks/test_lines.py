"""The suite's own lines, shrunk, on the CPU. Every peer that a line names is checked, through a stand-in."""

import dataclasses
import pickle

import pytest
import torch

from benchmarks import decode, lines, speed, summary, trained
from benchmarks.accuracy import ErrorLine
from benchmarks.building import MaskBuildingLine
from benchmarks.caches import make_caches
from benchmarks.check import WrongResult
from benchmarks.decode_calls import ours
from benchmarks.peers import TITLES
from benchmarks.records import Options
from benchmarks.topk import TopKLine
from benchmarks.workload import RULES
from tests.benchmarks import stand_ins

EVERY = [line for group in lines.GROUPS.values() for line in group]


def small_workload(w):
    sizes = {"batch": min(w.batch, 2), "length": 384 if w.pattern in RULES else 48, "heads": 4, "head_dim": 16}
    sizes |= {"window": w.window and 9, "packed": w.packed and (20, 1, 27), "queries": w.queries and 7}
    sizes |= {"kv_heads": w.kv_heads and 2, "value_dim": w.value_dim and 8, "layer": w.layer and 3}
    sharpness = 30 if w.scores == "softcap" else min(w.sharpness, 6)  # so that a cap matters
    return w._replace(**sizes, sharpness=sharpness, device="cpu")


def small_batch(batch):
    lengths = (128, 128 if len(set(batch.lengths)) == 1 else 80)
    queries = batch.queries and (min(batch.queries[0], 3), min(batch.queries[-1], 3))
    sizes = {"heads": 4, "kv_heads": min(batch.kv_heads, 2), "head_dim": 32, "latent": batch.latent and 24}
    return batch._replace(lengths=lengths, queries=queries, prefix=batch.prefix and 96, **sizes)


def small(line):
    if isinstance(line, decode.DecodeLine):
        baseline = line.baseline and (line.baseline[0], tuple(map(small_batch, line.baseline[1])))
        return dataclasses.replace(line, name="", batch=small_batch(line.batch), baseline=baseline, device="cpu")
    if isinstance(line, TopKLine):
        return TopKLine("", 9, 40, 12, 2, line.head_dim, "cpu")
    if isinstance(line, speed.RateLine | ErrorLine | MaskBuildingLine) and "triton" not in line.name:
        return dataclasses.replace(line, name="", workload=small_workload(line.workload))


KINDS = {repr(shrunk): (line.name, shrunk) for line in EVERY if (shrunk := small(line))}


@pytest.fixture
def with_peers(monkeypatch, tmp_path):
    stand_ins.install(monkeypatch)
    monkeypatch.setattr(decode, "ROTATED_BYTES", 0)
    monkeypatch.setattr(decode, "LEAST_CALLS", 1)
    monkeypatch.setattr(speed, "MOST_COPIES", 2)
    monkeypatch.setattr("benchmarks.meters.MIN_ROUNDS", 1)
    monkeypatch.setenv("ATTN_PEERS", str(tmp_path))
    torch.manual_seed(0)
    torch.save({3: [torch.randn(1, 64, heads, 8) for heads in (3, 1)]}, tmp_path / trained.FILE)


@pytest.mark.parametrize(("name", "line"), KINDS.values(), ids=[name for name, _ in KINDS.values()])
def test_ours_and_the_peers_agree_and_get_figures(name, line, with_peers):
    rows = list(line.measure(Options(seconds=0)))
    assert rows
    for row in rows:
        assert [figure.failure for figure in (row.ours, *row.peers.values()) if figure.failure] == []
        assert row.ours.value > 0 and row.ratios()
        if isinstance(line, ErrorLine):
            assert row.ours.value < 1
        elif name != "dropout":
            compared = {f"from {peer}" for peer in row.ratios() if peer in TITLES}
            assert compared <= set(row.ours.errors)


def test_every_peer_runs_on_some_line(with_peers):
    names = ("d64-1k", "sparse-prefix", "mla-h16", "cpu-causal", "older-decode-1x32k")
    rows = [row for _, line in lines.select(names) for row in small(line).measure(Options(None, None, ["forward"], 0))]
    assert {peer for row in rows for peer in row.ratios()} == set(TITLES)


def test_lines_have_their_own_names_and_reach_a_worker():
    assert len({line.name for line in EVERY}) == len(EVERY)
    assert [line.name for line in pickle.loads(pickle.dumps(EVERY))] == [line.name for line in EVERY]
    assert {group for groups in summary.KINDS.values() for group in groups} <= set(lines.GROUPS)


def test_lines_are_chosen_by_group_or_pattern():
    assert len(lines.select(["grid"])) == 18
    assert [line.name for _, line in lines.select(["d64-4k*", "d64-4k"])] == ["d64-4k", "d64-4k-causal"]
    assert len(lines.select(["all"])) + len(lines.select(["older"])) == len(EVERY)


def test_a_wrong_decode_is_caught():
    caches = make_caches(small_batch(lines.SERVING["draft4"]), "cpu")
    with pytest.raises(WrongResult, match="is off by"):
        decode.check(ours("auto", caches).call().flip(2), caches)


def test_a_line_without_its_trained_inputs_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN_PEERS", str(tmp_path))
    with pytest.raises(trained.Refused, match="not installed"):
        list(small(lines.GROUPS["real"][0]).measure(Options()))
