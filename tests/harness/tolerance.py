"""The rule: a result may err twice as much as plain PyTorch attention in the same dtype, both against float64.

On a few elements plain PyTorch can be exact by luck, so each element is also allowed the rounding of its own
value and of the terms that sum to it. An element with no terms, such as an empty row's, must be exact.
"""

import functools

import torch

from tests.harness import oracle

ACCUMULATOR_ROUNDINGS = 16  # between a dot product and its weight
LARGEST_REACH = 1024  # more comes from a fill value, whose rounding must not reach the weights


def precision(dtype, reach=0):
    """A weight's relative precision: one rounding to `dtype`, and those of numbers up to `reach` in its exponent."""
    accumulator = torch.promote_types(dtype, torch.float32)
    exponent = torch.as_tensor(reach, dtype=torch.float64).nan_to_num(0).clamp(max=LARGEST_REACH)
    return torch.finfo(dtype).eps + torch.finfo(accumulator).eps * (ACCUMULATOR_ROUNDINGS + exponent)


def assert_accurate(results, case, inputs, dropout_seed=None, label=""):
    """Holds each tensor of `results`, named and laid out as in the oracle's answer, to the rule."""
    exact = oracle.solve(case, inputs, torch.float64, dropout_seed, functools.partial(precision, case.dtype))
    plain = exact if case.dtype == torch.float64 else oracle.solve(case, inputs, case.dtype, dropout_seed)
    faults = [
        f"{name}: {fault}"
        for name, result in results.items()
        if (fault := _fault(name, result.detach(), exact.values[name], plain.values[name], exact.noise[name]))
    ]
    if faults:
        right = [name for name in results if not any(fault.startswith(f"{name}:") for fault in faults)]
        raise AssertionError("\n".join([f"{label} {case}", *faults, f"right: {', '.join(right) or 'nothing'}"]))


def _fault(name, result, exact, plain, noise):
    if result.shape != exact.shape:
        return f"shape {list(result.shape)}, expected {list(exact.shape)}"
    if result.numel() == 0:
        return None
    plain_error = (plain.double() - exact).abs().nan_to_num(0, posinf=0).max().item()
    magnitude = exact.abs().nan_to_num(0, posinf=0) + (name == "lse")  # a logarithm's precision is absolute
    number = torch.finfo(result.dtype)
    bound = 2 * plain_error * (magnitude + noise > 0) + noise + precision(result.dtype).item() * magnitude
    bound += max(number.tiny * number.eps, 1e-30)  # underflow
    error = torch.where(result == exact, 0, (result.double() - exact).abs())
    wrong = ~(error <= bound)
    if not wrong.any():
        return None

    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    extent = ", ".join(
        f"{low}..{high}" for low, high in zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True)
    )
    excess = (error / bound).nan_to_num(0, posinf=0).max().item()
    return (
        f"{len(places)} wrong of {list(result.shape)}, within [{extent}]; "
        f"{result.isnan().sum().item()} NaN, {result.isinf().sum().item()} inf; "
        f"first at {list(first)}: {result[first].item():.6g}, expected {exact[first].item():.6g} "
        f"+- {bound[first].item():.3g}; largest error {error.nan_to_num(0, posinf=0).max().item():.3g} "
        f"(plain PyTorch {plain_error:.3g}), at worst {excess:.3g} times its bound"
    )
