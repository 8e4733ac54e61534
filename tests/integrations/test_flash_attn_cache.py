"""`flash_attn_with_kvcache`, whose new tokens are stored by one Triton kernel or by PyTorch ops."""

import importlib.util
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from attn.integrations import flash_attn as fa2
from attn.integrations.flash_attn import _cache
from attn.integrations.flash_attn_3 import flash_attn_interface as fa3
from tests.integrations.flash_reference import DEVICE, close, each_sequence, ints, poisoned, randn, starts, turned

K, ROOM, LENGTHS = 40, 32, [3, 0, 15]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "kernel"])
def either_way(request, monkeypatch):
    if request.param == "kernel" and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    monkeypatch.setattr(_cache, "has_triton", lambda device: request.param == "kernel")


class Stored:
    """A cache of three sequences, with NaN wherever nothing has been written."""

    def __init__(self, layout, table_name="block_table"):
        self.options = {"cache_seqlens": ints(LENGTHS)}
        self.table = ints([[0], [1], [2]])
        if layout == "indexed":
            self.table = ints([[3], [0], [2]])
            self.options["cache_batch_idx"] = self.table[:, 0]
        elif layout == "paged":
            self.options[table_name] = self.table = ints([[5, 1], [0, 7], [2, 4]])
        elif layout == "paged and indexed":
            self.table = ints([[5, 1], [0, 7], [2, 4]])
            self.options |= {table_name: self.table.flip(0), "cache_batch_idx": ints([2, 1, 0])}
        # Heads come before rows in memory, and K and V share it.
        self.memory = poisoned(8 if "paged" in layout else 4, 2, 2, ROOM // self.table.shape[1], K)
        self.k, self.v = self.memory.transpose(2, 3).unbind(1)
        self.keys, self.values = ([randn(length, 2, K) for length in LENGTHS] for _ in range(2))
        self.write(self.k, self.keys)
        self.write(self.v, self.values)

    def write(self, cache, sequences):
        for pages, rows in zip(self.table, sequences, strict=True):
            position = torch.arange(len(rows), device=DEVICE)
            cache[pages[position // cache.shape[1]], position % cache.shape[1]] = rows.to(cache.dtype)

    def expect(self, qs, ks, vs, join=torch.stack, rotary=None, at=LENGTHS, first=(0, 0, 0), **options):
        """Checks the whole cache, and returns the exact result."""
        if rotary is not None:
            cos, sin, interleaved = rotary
            moves = bool(options.keys() & {"causal", "window_size", "attention_chunk"})
            ks = [turned(k, cos, sin, c + torch.arange(len(k)), interleaved) for k, c in zip(ks, at, strict=True)]
            qs = [
                turned(q, cos, sin, c + torch.arange(len(q)) * moves, interleaved) for q, c in zip(qs, at, strict=True)
            ]
        wholes = []
        for cache, olds, news in ((self.k, self.keys, ks), (self.v, self.values, vs)):
            whole, expected = [torch.cat(pair) for pair in zip(olds, news, strict=True)], poisoned(*cache.shape)
            self.write(expected, whole)
            close(cache.nan_to_num(99), expected.nan_to_num(99))
            wholes.append([rows[start:] for rows, start in zip(whole, first, strict=True)])
        assert self.options["cache_seqlens"].tolist() == LENGTHS
        return each_sequence(qs, *wholes, join, **options)


@pytest.mark.parametrize("layout", ["rows", "indexed", "paged", "paged and indexed"])
@pytest.mark.parametrize(
    ("queries", "keys", "interleaved", "options"),
    [
        (1, 1, None, {}),
        (3, 3, True, {"causal": True, "softcap": 3.0}),
        (3, 2, False, {"softmax_scale": 0.1}),
        (2, 4, False, {"window_size": (2, 1)}),
    ],
)
def test_new_tokens_are_turned_stored_and_seen(either_way, layout, queries, keys, interleaved, options):
    cache, q, (k, v), (cos, sin) = (
        Stored(layout),
        randn(3, queries, 4, K, grad=True),
        randn(2, 3, keys, 2, K),
        randn(2, ROOM, 16) / 2,
    )
    given = [x.clone() for x in (q, k, v)]
    options = options | {"alibi_slopes": torch.rand(3, 4, device=DEVICE)}
    tables = () if interleaved is None else (cos, sin)
    ours = fa2.flash_attn_with_kvcache(
        q,
        cache.k,
        cache.v,
        k,
        v,
        *tables,
        **cache.options,
        **options,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )
    close(ours, cache.expect(q, k, v, rotary=(cos, sin, interleaved) if tables else None, **options))
    assert all(map(torch.equal, given, (q, k, v))) and not ours[0].requires_grad


@pytest.mark.parametrize("layout", ["rows", "indexed", "paged"])
def test_left_padding_hides_keys_and_shifts_no_position(either_way, layout):
    cache, q, (k, v), (cos, sin) = Stored(layout), randn(3, 2, 4, K), randn(2, 3, 2, 2, K), randn(2, ROOM, 8) / 2
    first, options = [2, 0, 9], {"causal": True}
    out = fa2.flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, cos, sin, cache_leftpad=ints(first), **cache.options, **options
    )
    close(out, cache.expect(q, k, v, rotary=(cos, sin, True), first=first, **options)[0])


def test_one_length_for_all_or_the_whole_cache(either_way):
    q, (keys, values), (k, v) = randn(2, 1, 4, K), randn(2, 2, 9, 2, K), randn(2, 2, 1, 2, K)
    close(fa2.flash_attn_with_kvcache(q, keys, values), each_sequence(q, keys, values)[0])
    close(
        fa2.flash_attn_with_kvcache(q, keys, values, cache_seqlens=4), each_sequence(q, keys[:, :4], values[:, :4])[0]
    )
    exact = each_sequence(q, torch.cat([keys[:, :4], k], 1), torch.cat([values[:, :4], v], 1))[0]
    close(fa2.flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=4), exact)
    close(
        fa2.flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=4, softmax_scale=torch.tensor(K**-0.5)), exact
    )


@pytest.mark.parametrize("layout", ["rows", "paged", "paged and indexed"])
@pytest.mark.parametrize("options", [{"causal": True}, {"attention_chunk": 4}, {}], ids=str)
def test_fa3_packs_its_new_tokens_and_takes_other_rotary_positions(layout, options):
    cache, (cos, sin), at, first = Stored(layout, "page_table"), randn(2, ROOM, 8) / 2, [7, 1, 4], [1, 0, 2]
    queries, keys = [2, 1, 5], [3, 0, 5]
    q, (k, v) = randn(8, 4, K), randn(2, 9, 2, K)  # the last row is in no sequence
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, None, cos, sin, cu_seqlens_q=starts(queries), cu_seqlens_k_new=starts(keys),
        rotary_seqlens=ints(at), cache_leftpad=ints(first), return_softmax_lse=True, **cache.options, **options,
        scheduler_metadata=fa3.get_scheduler_metadata(3, 5, ROOM, 4, 2, K, ints(LENGTHS)),
    )  # fmt: skip
    parts = q.split(queries), k[:8].split(keys), v[:8].split(keys)
    close((out, lse), cache.expect(*parts, torch.cat, (cos, sin, True), at, first, **options))


@pytest.mark.parametrize("layout", ["rows", "paged"])
def test_fa3_with_a_batch_in_chunks(either_way, layout):
    cache, q, (k, v), (cos, sin) = (
        Stored(layout, "page_table"),
        randn(3, 3, 4, K),
        randn(2, 3, 3, 2, K),
        randn(2, ROOM, 8) / 2,
    )
    at = [7, 1, 4]
    out = fa3.flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, None, cos, sin, rotary_seqlens=ints(at), attention_chunk=4, **cache.options
    )
    close(out, cache.expect(q, k, v, rotary=(cos, sin, True), at=at, attention_chunk=4)[0])


def test_an_fp8_cache_takes_new_codes_exactly():
    q, keys, values, k, v = (randn(2, rows, 2, 32).to(torch.float8_e4m3fn) for rows in (1, 16, 16, 1, 1))
    out = fa3.flash_attn_with_kvcache(
        q, keys, values, k, v, cache_seqlens=6, v_descale=torch.full((2, 2), 0.5, device=DEVICE)
    )
    assert torch.equal(keys.float()[:, 6:7], k.float()) and torch.equal(values.float()[:, 6:7], v.float())
    close(out, each_sequence(q.float(), keys.float()[:, :7], values.float()[:, :7] / 2)[0], 2e-2)


def test_padding_sequences_write_nothing(either_way):
    """transformers pads a batch with lengths of -1 and pages of -1."""
    q, (keys, values), (k, v), (cos, sin) = (
        randn(2, 1, 4, K),
        randn(2, 4, 16, 2, K),
        randn(2, 2, 1, 2, K),
        randn(2, 32, 8),
    )
    before = values.clone()
    out = fa2.flash_attn_with_kvcache(
        q, keys, values, k, v, cos, sin, ints([-1, 2]), block_table=ints([[-1, -1], [1, -1]])
    )
    before[1, 2] = v[1, 0]
    assert torch.equal(values, before) and not out[0].any() and out[1].isfinite().all()


@pytest.mark.parametrize("table", [None, [[0], [1]]])
def test_an_overfull_sequence_spills_nowhere(either_way, table):
    q, (keys, values), (k, v) = randn(2, 2, 4, K), randn(2, 2, 16, 2, K), randn(2, 2, 2, 2, K)
    before, cache = values.clone(), _cache.Cache(keys, values, table and ints(table), ints([15, 5]), 2)
    if DEVICE == "cpu" and not _cache.has_triton(DEVICE):
        with pytest.raises(ValueError, match="make 17 keys, but a sequence holds 16"):
            _cache.append(q, k, v, cache, None)
    else:
        assert _cache.append(q, k, v, cache, None)[1].tolist() == [17, 7]
        before[0, 15], before[1, 5:7] = v[0, 0], v[1]
    assert torch.equal(values, before)


def test_a_decoding_step_compiles_into_one_graph():
    cache, q, (k, v), (cos, sin) = Stored("paged"), randn(3, 1, 4, K), randn(2, 3, 1, 2, K), randn(2, ROOM, 8) / 2
    cache.k, cache.v = cache.k.contiguous(), cache.v.contiguous()
    step = torch.compile(fa2.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    close(step(q, cache.k, cache.v, k, v, cos, sin, **cache.options), cache.expect(q, k, v, rotary=(cos, sin, True))[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_a_traced_step_turns_and_stores_at_other_lengths(either_way, options, tracer):
    cache, q, (k, v), (cos, sin) = Stored("rows"), randn(3, 2, 4, K), randn(2, 3, 2, 2, K), randn(2, ROOM, 8) / 2

    def step(q, k_cache, v_cache, lengths):
        return fa2.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lengths, **options)

    example = -q, *randn(2, *cache.k.shape), ints([1, 1, 1])
    traced = make_fx(step)(*example) if tracer == "make_fx" else torch.jit.trace(step, example, check_trace=False)
    out = traced(q, cache.k, cache.v, ints(LENGTHS))
    close(out, cache.expect(q, k, v, rotary=(cos, sin, True), **options)[0])


def test_bad_input_is_named_and_writes_nothing(either_way):
    q, (keys, values), (k, v), (cos, sin) = (
        randn(2, 1, 4, K),
        randn(2, 2, 16, 2, K),
        randn(2, 2, 1, 2, K),
        randn(2, 16, 8),
    )
    before, good = keys.clone(), {"q": q, "k": k, "v": v, "cache_seqlens": ints([1, 2])}
    for change, message in (
        ({"v": None}, "k and v go together"),
        ({"k": None, "v": None, "rotary_cos": cos, "rotary_sin": sin}, "rotary_sin need them"),
        ({"rotary_cos": cos}, "rotary cos and sin"),
        ({"rotary_cos": cos[:9], "rotary_sin": sin[:9]}, "at least 16 positions"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": ints([1])}, r"cache_seqlens must be torch.int32 \[2\]"),
        ({"cache_batch_idx": ints([0, 1]).long()}, "cache_batch_idx must be"),
        ({"cache_leftpad": ints([0])}, "cache_leftpad must be"),
        ({"cache_leftpad": ints([0, 0, 1])[::2]}, "cache_leftpad must be contiguous"),
        ({"cache_seqlens": -3}, "cache_seqlens must be at least 0"),
        ({"softmax_scale": torch.tensor(math.nan)}, "softmax_scale"),
        ({"block_table": ints([[0, 1], [1, 0]]).T}, "page table"),
        ({"block_table": ints([[0]])}, "page table must be"),
        ({"v": v[:, :, :1]}, "v must be"),
        ({"k": k.double()}, "k must be"),
        ({"q": q[:, :, :3]}, "must divide"),
        ({"window_size": 3}, "window_size"),
        ({"window_size": (1.5, 0)}, "window"),
        ({"softmax_scale": math.inf}, "scale"),
        ({"alibi_slopes": torch.ones(3, device=DEVICE)}, "slopes"),
    ):
        with pytest.raises(ValueError, match=message):
            fa2.flash_attn_with_kvcache(k_cache=keys, v_cache=values, **good | change)
        assert torch.equal(keys, before), change
