"""Holds any backend to a float64 oracle, through the public API.

    check(Case(queries=(19, 45), right=0, heads=4, kv_heads=2), "triton_tiled")

`case` and `formulas` describe calls, `call` makes them, `backends` says who takes which, `oracle` and `tolerance`
judge the results, and `catalogue` and `strategies` supply cases by name and at random.
"""

from tests.harness.backends import BACKENDS, on_backends, route, watching
from tests.harness.call import arguments
from tests.harness.case import DEVICE, GPU, Case, make_inputs
from tests.harness.checker import check, run
from tests.harness.tolerance import assert_accurate

__all__ = [
    "BACKENDS",
    "DEVICE",
    "GPU",
    "Case",
    "arguments",
    "assert_accurate",
    "check",
    "make_inputs",
    "on_backends",
    "route",
    "run",
    "watching",
]
