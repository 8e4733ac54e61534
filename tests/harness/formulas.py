"""Rules and score functions as text, so that a case can be hashed, printed and generated.

A formula is a Python expression in `s`, `b`, `h`, `i` and `j`, `torch`, `F`, and the tensors of `captured_by`.
"""

import functools
import math

import torch

LEARNED = ("temperature", "gain", "table", "by_query", "by_key", "pairs")
FIXED = ("document", "prefix", "bucket", "chosen")
REACH = 16  # `table` has an entry for each distance from -REACH to REACH
CELL = 48  # the side of a block of `chosen`, which is no kernel's tile


@functools.cache
def names_in(formula):
    return frozenset(compile(formula or "None", "<formula>", "eval").co_names)


def function_of(formula, parameters, captured):
    """A new closure, of the same code for the same formula."""
    names = sorted(names_in(formula).intersection(captured))
    return _maker(formula, parameters, ", ".join(names))(*(captured[name] for name in names))


@functools.cache
def _maker(formula, parameters, names):
    return eval(f"lambda {names}: lambda {parameters}: {formula}", {"torch": torch, "F": torch.nn.functional})


def captured_by(case, device):
    """The tensors that the case's formulas name. They differ in rank, dtype and strides."""
    named = (names_in(case.rule) | names_in(case.score_mod)).intersection(LEARNED + FIXED)
    if not named:
        return {}
    generator = torch.Generator().manual_seed(case.seed)
    sequences, (queries, keys) = len(case.q_lengths), case.longest
    longest, wide = max(queries, keys), torch.promote_types(case.dtype, torch.float32)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=wide)

    makers = {
        "temperature": lambda: normal().abs() + 0.5,
        "gain": lambda: 1 + 0.3 * normal(case.heads),
        "table": lambda: normal(case.heads, 2 * REACH + 1).to(case.dtype),
        "by_query": lambda: normal(queries),
        "by_key": lambda: normal(sequences, keys).to(case.dtype),
        "pairs": lambda: normal(keys, queries).T,
        "document": lambda: (normal(longest).sigmoid() * 5).int().sort().values,
        "prefix": lambda: (normal(sequences).sigmoid() * keys).long(),
        "bucket": lambda: torch.arange(longest).log1p().mul(3).long(),
        "chosen": lambda: normal(case.heads, math.ceil(queries / CELL), math.ceil(keys / CELL)) > 0,
    }
    return {name: makers[name]().to(device) for name in sorted(named)}
