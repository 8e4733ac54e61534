"""Every method that changes a cache, broken off at every moment, against a dictionary of lists."""

import contextlib
import copy
import itertools
import random
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn
from attn.cache import OutOfPages, PagedKVCache, Quantization, Rope, TreeAttnMetadata


class Injected(BaseException):
    """Like KeyboardInterrupt, it passes `except Exception`."""


class FailingOperation(TorchDispatchMode):
    """As when memory runs out."""

    def __init__(self, moment):
        super().__init__()
        self.moment, self.count = moment, itertools.count()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attn":
            with self:  # to see the operations inside
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})
        if next(self.count) == self.moment:
            raise Injected
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def interrupted_line(moment):
    """As when Ctrl-C arrives."""
    count, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(("attn.cache._p", "attn.cache._t", "attn.cache._st")):
            return None
        if event == "line" and next(count) == moment:
            raise Injected
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


any_failure = pytest.mark.parametrize("failure", [FailingOperation, interrupted_line])


def attempts(cache, failure, change):
    """Yields a copy of the cache after each failure of `change`, until it gets through."""
    for moment in itertools.count():
        twin = copy.deepcopy(cache)
        try:
            with failure(moment):
                change(twin)
        except Injected:
            yield twin
        else:
            return


def rows(numbers):
    return torch.tensor(numbers, dtype=torch.float32).view(1, -1, 1, 1).repeat(1, 1, 1, 2)


def append(cache, step, numbers):
    for layer in range(cache.layers):
        cache.append(layer, rows(numbers), rows(numbers), step)


def contents(cache):
    """None stands for a token that is reserved and has not come. Layer 0 may have a window, and so only the last."""

    def numbers(held):
        return [None if number != number else round(number) for number in held[:, 0, 0].tolist()]

    tails, whole = ({each: numbers(cache.gather(n, each)[n]) for each in cache.sequences} for n in range(2))
    window = window_of(cache)
    for tail, held in zip(tails.values(), whole.values(), strict=True):
        assert tail == held[len(held) - len(tail) :] and len(tail) >= min(len(held), window or len(held))
    return whole


def window_of(cache):
    return cache._ledger.pools[0].window


def free_pages(cache):
    return [cache.free_pages_in(layer) for layer in range(cache.layers)]


def assert_sound(cache):
    """Attention agrees with `gather`, every free page can be filled with harm to no one, and no page is lost."""
    held = contents(cache)
    masks = cache.prefix_masks(list(held), ROOT)
    for layer, window in enumerate([window_of(cache), None]):
        out = attn.memory_efficient_attention(rows([0] * len(held)), *cache[layer], masks[layer])
        for mean, numbers in zip(out[0, :, 0, 0].tolist(), held.values(), strict=True):
            seen = numbers[-(window or 0) :]
            assert None in seen or mean == pytest.approx(sum(seen) / max(len(seen), 1), abs=0.01)
    filler, room = cache.allocate(), cache.free_pages * cache.page_size
    append(cache, cache.reserve({filler: room}), [-1] * room)
    assert contents(cache) == held | {filler: [-1] * room}
    for sequence in cache.sequences:
        cache.free(sequence)
    assert free_pages(cache) == [cache[layer][0].shape[0] for layer in range(cache.layers)]


def forked(**options):
    """Three sequences share a page, in which they have different lengths. A free page holds old tokens."""
    cache = PagedKVCache(layers=2, kv_heads=1, head_dim=2, page_size=4, max_batch=8, **{"pages": 9} | options)
    append(cache, cache.reserve({cache.allocate(): 7, cache.allocate(): 4}), [1, 2, 3, 4, 5, 6, 7, 9, 9, 9, 9])
    cache.free(1)
    cache.fork(0, 6)
    cache.fork(0, 5)
    return cache


ROOT = TreeAttnMetadata.from_tree_choices([])
# Its "reserve" needs every page of layer 0, and so takes the one that it has just given back.
HYBRID = {"window_left": [1, None], "pages": [4, 9]}
CHANGES = {
    "allocate": lambda cache: cache.allocate(),
    "fork": lambda cache: cache.fork(0, 5),
    "truncate": lambda cache: cache.truncate(0, 2),
    "free": lambda cache: cache.free(0),
    "reserve": lambda cache: cache.reserve({0: 2, 2: 1, 3: 2}),
    "padded reserve": lambda cache: cache.reserve({2: 3}, pad_sequences=2, pad_tokens=4),
    "prefix_masks": lambda cache: cache.prefix_masks([0], ROOT, pad_sequences=2),
}


@pytest.mark.slow
@any_failure
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("options", [{}, HYBRID], ids=["alike", "hybrid"])
def test_a_change_that_breaks_off_has_not_happened_or_is_whole(failure, name, options):
    cache = forked(value_format="int8", **options)
    CHANGES[name](whole := copy.deepcopy(cache))
    before, after = ((contents(each), free_pages(each)) for each in (cache, whole))
    outcomes = []
    for twin in attempts(cache, failure, CHANGES[name]):
        outcomes.append((contents(twin), free_pages(twin)))
        assert_sound(twin)
    # Only an interrupt on the way out, when all is done, finds the change made.
    done = 0 if failure is FailingOperation or before == after else outcomes.count(after)
    assert done <= 3 and outcomes == [before] * (len(outcomes) - done) + [after] * done


@any_failure
def test_an_append_that_breaks_off_can_be_tried_again(failure):
    cache, rope = forked(value_format="int4"), Rope.from_theta(2)
    step, query = cache.reserve({0: 2}), rows([1, 2])

    def write(state):
        cache, step, query = state
        cache.append(0, rows([3, 4]), rows([5, 6]), step, query=query, rope=rope, out=query)

    def snapshot(state):
        return torch.cat([each.flatten() for each in (*state[0].gather(0, 0), state[2])]).nan_to_num(-1).tolist()

    state = cache, step, query
    write(whole := copy.deepcopy(state))
    outcomes = [snapshot(twin) for twin in attempts(state, failure, write)]
    assert len(outcomes) > 20 and outcomes == [snapshot(state)] * len(outcomes) and outcomes[0] != snapshot(whole)


@any_failure
@pytest.mark.parametrize("method", ["calibrate", "load_state_dict"])
@pytest.mark.parametrize("options", [{}, HYBRID], ids=["alike", "hybrid"])
def test_scales_change_together_or_not_at_all(failure, method, options):
    fixed = Quantization("int8", per="layer")
    cache = PagedKVCache(
        layers=2, kv_heads=1, head_dim=2, key_format=fixed, value_format=fixed, **{"pages": 1} | options
    )
    whole = copy.deepcopy(cache)
    whole.calibrate(1, rows([127]), rows([254]))
    arguments = (1, rows([127]), rows([254])) if method == "calibrate" else (whole.state_dict(),)

    def scales(cache):
        stored = [cache.state_dict()[f"{name}.scale"][1].item() for name in ("key", "value")]
        uncalibrated = [[layer.place in each.uncalibrated for each in layer.stores.values()] for layer in cache._layers]
        return stored, [each.scale.item() for each in cache[1]], uncalibrated

    outcomes = [scales(twin) for twin in attempts(cache, failure, lambda twin: getattr(twin, method)(*arguments))]
    assert scales(whole) == ([1, 2], [1, 2], [[True, True], [False, False]])
    assert len(outcomes) > 10 and outcomes.count(scales(whole)) <= 1
    assert all(each in (scales(cache), scales(whole)) for each in outcomes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"window_left": [2, None], "pages": [7, 30]}], ids=["alike", "hybrid"])
def test_a_long_run_with_failures_at_random_moments(seed, options):
    draw, cache = random.Random(seed), forked(**options)
    model = contents(cache)
    for _ in range(120):
        sequence = draw.choice(list(model))
        length, changed = draw.randint(0, len(model[sequence])), dict(model)
        action = draw.choice(["reserve", "reserve", "truncate", "fork" if len(model) < 5 else "free"])
        arguments = [sequence, length]
        if action == "reserve":
            arguments = [{each: draw.randrange(4) for each in model}]
            changed = {each: model[each] + [None] * count for each, count in arguments[0].items()}
        elif action == "free":
            arguments = [sequence]
            del changed[sequence]
        else:
            changed[cache._ledger._next_id if action == "fork" else sequence] = model[sequence][:length]
        try:
            with draw.choice([FailingOperation, interrupted_line])(draw.randrange(draw.choice([20, 600]))):
                step = getattr(cache, action)(*arguments)
        except (Injected, OutOfPages):
            assert contents(cache) in (model, changed)
            model = contents(cache)
            continue
        except ValueError as error:
            assert options and "has given back" in str(error) and contents(cache) == model
            continue
        model = changed
        if action == "reserve":
            new = {each: [draw.randrange(100) for _ in range(count)] for each, count in arguments[0].items()}
            append(cache, step, [number for numbers in new.values() for number in numbers])
            model = {each: model[each][: len(model[each]) - len(new[each])] + new[each] for each in model}
        assert contents(cache) == model
    assert_sound(cache)
