"""A write is checked and traced once for each key, and gives what it would give with an empty cache."""

import random as chance
import re
from unittest import mock

import pytest
import torch

from attn import QuantizedKV
from attn.cache import Rope, _run, write_kv
from attn.core.prepared import CACHE
from tests.cache.plain import assert_near, random, turned

HEADS, WIDTH = 2, 8


def test_new_lengths_addresses_and_numbers_are_bound_at_launch(device):
    def check(tokens, pages, magnitude):
        query, key, value = random(tokens, 3, HEADS, WIDTH, device=device, seed=tokens).unbind(1)
        caches = torch.zeros(2, pages, 4, HEADS, WIDTH, device=device)
        slots, positions = (4 * pages - 1 - torch.arange(2 * tokens, device=device)).view(-1, 2).unbind(1)
        rope = Rope(torch.full((4,), 1 / tokens, device=device), magnitude=magnitude)
        out = write_kv(key, value, *caches, slots, query=query, rope=rope, positions=positions)
        assert_near(out, turned(query, positions, rope.frequencies, magnitude=magnitude))
        assert_near(caches[0].flatten(0, 1)[slots], turned(key, positions, rope.frequencies, magnitude=magnitude))
        assert torch.equal(caches[1].flatten(0, 1)[slots], value)

    check(17, 20, 1.0)
    with mock.patch.object(_run, "check_job", side_effect=AssertionError("it was checked again")):
        check(22, 31, 1.5)


def outcome(changes):
    def size(name, usual):
        return usual + changes.get(name, 0)

    tokens, pages = size("tokens", 20), size("pages", 20)
    query, key, value = (random(size(name, tokens), HEADS, WIDTH, seed=len(name)) for name in ("query", "key", "value"))
    key.requires_grad_("trained" in changes)
    pool = torch.zeros(64, 18 + changes.get("page_size", 0), HEADS, WIDTH)
    key_cache, value_cache = pool[:pages], pool[0 if "overlap" in changes else 32 :][: size("value_pages", pages)]
    value_cache, coded = value_cache[:, : size("value_page_size", 18)], []
    if "quantized" in changes:
        key_cache = QuantizedKV.quantize(key_cache, "int8", per="token" if changes["quantized"] > 0 else "head")
        key_cache.scale.fill_(0.1)
        coded = [key_cache.codes, key_cache.scale]
    slots, positions = (torch.arange(size(name, tokens)) for name in ("slots", "positions"))
    out = query if "in_place" in changes else torch.zeros(size("out", tokens), HEADS, WIDTH)
    try:
        write_kv(
            key,
            value,
            key_cache,
            value_cache,
            slots,
            query=query,
            rope=Rope.from_theta(8),
            positions=positions,
            out=out,
        )
    except ValueError as error:
        assert not pool.any()
        return str(error)
    return [each.tolist() for each in (out, pool, *coded)]


def test_any_sequence_of_good_and_bad_writes():
    names = "tokens pages page_size query key value value_pages value_page_size slots positions out trained overlap"
    names, picks = [*names.split(), "quantized", "in_place"], chance.Random(0)
    writes = [{name: picks.choice([1, -1]) for name in picks.sample(names, picks.randrange(3))} for _ in range(150)]
    together = list(map(outcome, writes))
    for changes, actual in zip(writes, together, strict=True):
        with mock.patch.dict(CACHE, clear=True):
            assert actual == outcome(changes), changes
    assert len({re.sub(r"\d+", "", each) for each in together if isinstance(each, str)}) >= 8


def test_caches_that_alternate_in_a_pool_are_apart_and_shifted_views_of_it_are_not(device):
    """Page p of the second view is page p + 1 of the first, so only the slots keep two such writes apart."""
    pool, slots = torch.zeros(8, 4, HEADS, WIDTH, device=device), torch.tensor([1, 9], device=device)
    key, value = random(2, 2, HEADS, WIDTH, device=device)
    with pytest.raises(ValueError, match="key_cache is written to, so it must not share memory with value_cache"):
        write_kv(key, value, pool[:-1], pool[1:], slots)
    assert not pool.any()
    write_kv(key, value, pool[0::2], pool[1::2], slots)
    assert torch.equal(pool[[0, 4], 1], key) and torch.equal(pool[[1, 5], 1], value)
