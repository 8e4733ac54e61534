"""Every private name of torch that attn relies on. Each has a test, and no other module may use one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

are_transforms_active = torch._C._are_functorch_transforms_active
assert_async = torch._assert_async
check_when_run = torch._check
# As Inductor allocates: past the dispatcher.
empty_on_the_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
dispatch_mode_count = torch._C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
is_zero_tensor = Tensor._is_zerotensor
storage_at = torch._C._construct_storage_from_data_pointer
unregister = torch.library.Library._destroy
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

GetAttrKey = _pytree.GetAttrKey
register_pytree_node = _pytree.register_pytree_node
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten

# A build without a GPU lacks these two.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: torch.cuda.current_stream().cuda_stream)


def is_watched() -> bool:
    """Whether a compiler, mode or transform needs to see a pass as an op."""
    return (
        is_dynamo_compiling()
        or torch.compiler._is_compiling_flag
        or dispatch_mode_count() > 0
        or are_transforms_active()
        or (forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled())
        or torch._C._is_tracing()
        or (_python_dispatch._is_in_torch_dispatch_mode and is_traced_before_dispatch())  # the flag is quicker
    )


def hides_values() -> bool:
    """Whether what watches is a tracer or a transform, and not a mode that only looks on, as a profiler's does."""
    if torch.compiler.is_compiling() or are_transforms_active() or torch._C._is_tracing():
        return True
    return is_traced_before_dispatch() or any(mode.is_infra_mode() for mode in dispatch_modes())


def is_traced_before_dispatch() -> bool:
    """`make_fx(pre_dispatch=True)` keeps its mode on a stack of its own."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` without the Python around it, which serves only `torch.func`. Its `backward` is spared the same."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def sees_tangents() -> bool:
    """In forward mode, and not inside an `autograd.Function`, which answers for the tangents itself."""
    return is_in_forward_mode() and torch._C._is_fwd_grad_enabled()


def is_only_under_jvp() -> bool:
    """Whether one `torch.func.jvp` is all that watches."""
    if torch.compiler.is_compiling() or dispatch_mode_count() > 0 or not sees_tangents():
        return False
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return [each.key() for each in transforms] == [torch._C._functorch.TransformType.Jvp]


def primal_and_tangent(tensor: Tensor) -> list[Any]:
    """As they are outside that `jvp`. The tangent may be None."""
    parts = forward_ad.unpack_dual(tensor)
    return [part if part is None else torch._C._functorch._unwrap_for_grad(part, 1) for part in parts]


@contextlib.contextmanager
def outside_jvp() -> Iterator[None]:
    transform = torch._C._functorch.pop_dynamic_layer_stack()
    try:
        with forward_ad._set_fwd_grad_enabled(False):
            yield
    finally:
        torch._C._functorch.push_dynamic_layer_stack(transform)


@contextlib.contextmanager
def unseen_by_jit() -> Iterator[None]:
    """`torch.jit.trace` makes every size a tensor, and warns whenever one is compared."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def legacy_samples(batched: Tensor) -> Tensor:
    """A tensor that `is_legacy_batched`, with its samples along a first dimension."""
    samples = torch._remove_batch_dim(batched, 1, 0, 0)
    if is_legacy_batched(samples):
        raise NotImplementedError("attn cannot nest vectorize=True or is_grads_batched=True: use torch.func")
    return samples


def legacy_batch(samples: Tensor) -> Tensor:
    return torch._add_batch_dim(samples, 0, 1)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_exporting() -> bool:
    # Under torch 2.11's compiler the public function is always true; the flag behind it is right.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def recomputes_to_save_memory() -> bool:
    """Whether the compiler is set to. It must have been imported."""
    config = torch._functorch.config
    return config.activation_memory_budget < 1 or config.aggressive_recomputation


def version_of(tensor: Tensor) -> int:
    """It rises with each write that autograd hears of."""
    return tensor._version


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def known_length_bounds(jagged: Any) -> dict[str, Any]:
    """As `nested_tensor_from_jagged` takes them. Unlike the public way, this never reads the device."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


def nested_lengths(nested: Tensor) -> list[int]:
    """Of a strided nested tensor."""
    return nested._nested_tensor_size()[:, 0].tolist()


def nested_like(nested: Tensor, values: Tensor) -> Tensor:
    layout = nested._nested_tensor_size(), nested._nested_tensor_strides(), nested._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(values.flatten(), *layout)


def never_compiled(function: _Function) -> _Function:
    """Unlike `torch.compiler.disable`, this neither imports the compiler nor adds to the time of a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_dynamo_inferring_shapes() -> bool:
    """Whether Dynamo is running one node on fake tensors, as opposed to anyone running its finished graph."""
    return torch._dynamo.utils.get_current_node() is not None


def functions_traced_since(function: Callable[..., Any]) -> Iterator[str]:
    """While Dynamo infers shapes: the names of what it has put into its graph since it last put `function` there."""
    node: Any = torch._dynamo.utils.get_current_node()
    while (node := node.prev).op != "root" and node.target is not function:
        if node.op == "call_function":
            yield getattr(node.target, "__name__", "")


def example_of(number: Any) -> Any:
    """The value that a symbolic size has in this trace. Unlike `int`, this does not tie the graph to it."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """No mode sees the operations in this block, so its tensors are real and stay out of any graph."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def as_outside_an_op() -> Iterator[None]:
    """Inside an op torch turns off autograd, in a way that `enable_grad` does not undo, and under a mode vmap too."""
    keys = torch._C.DispatchKey
    excluded = torch._C.DispatchKeySet(keys.AutocastCPU) | torch._C.DispatchKeySet(keys.AutocastCUDA)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


def call_with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Lets Dynamo trace a function that enters and leaves a mode, also inside a checkpoint."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)
