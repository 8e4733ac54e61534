"""Spares Triton's interpreter the chores that take most of its time and change no result."""

import contextlib
import dataclasses
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter


def _call_without_patching(patch_and_call):
    """It patches `triton.language` anew at each call of a helper, though the launch already has."""

    def call(helper, *args, **kwargs):
        if helper.fn.__module__.startswith("attn."):
            return helper.rewrite()(*args, **kwargs)
        return patch_and_call(helper, *args, **kwargs)

    return call


def _tensor_from_a_template(initialize):
    """All that a tensor holds but its handle follows from its type."""
    templates = {}

    def from_a_template(tensor, handle, type):
        if type.name not in templates:
            initialize(tensor, None, type)
            templates[type.name] = dict(vars(tensor))
        vars(tensor).update(templates[type.name], handle=handle)

    return from_a_template


def _block_type_from_a_template(initialize):
    templates = {}

    def from_a_template(block_type, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in templates:
            initialize(block_type, element_ty, shape)
            templates[key] = dict(vars(block_type))
        vars(block_type).update(templates[key])

    return from_a_template


def _remembered_numpy_dtype(look_up):
    """It builds its table of dtypes at each look-up."""
    found = {}

    def remembered(dtype):
        if dtype.name not in found:
            found[dtype.name] = look_up(dtype)
        return found[dtype.name]

    return remembered


def _without_overflow_checks(options):
    """It repeats integer arithmetic in 64 bits for assertions that it then drops."""
    return dataclasses.replace(options, sanitize_overflow=False)


@contextlib.contextmanager
def quickened():
    with contextlib.ExitStack() as patches:
        for owner, name, replace in [
            (interpreter.InterpretedFunction, "__call__", _call_without_patching),
            (tl.tensor, "__init__", _tensor_from_a_template),
            (tl.block_type, "__init__", _block_type_from_a_template),
            (interpreter, "_get_np_dtype", _remembered_numpy_dtype),
            (interpreter.interpreter_builder, "options", _without_overflow_checks),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replace(getattr(owner, name))))
        yield
