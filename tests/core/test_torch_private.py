"""Each private name of torch still means what attn takes it to."""

import ast
import contextlib
import inspect
import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attn.core import torch_private as private

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def seen_under_vmap(question):
    answers = []
    torch.vmap(lambda x: answers.append(question(x)) or x)(torch.ones(2))
    return answers[0]


def jagged(**bounds):
    return torch.nested.nested_tensor_from_jagged(torch.ones(5, 2, 4), torch.tensor([0, 2, 5]), **bounds)


def test_every_name_has_a_test():
    statements = ast.parse(inspect.getsource(private)).body
    names = {each.name for each in statements if isinstance(each, ast.FunctionDef)}
    names |= {each.targets[0].id for each in statements if isinstance(each, ast.Assign)}
    tests = inspect.getsource(inspect.getmodule(jagged))
    assert len(names) > 20
    assert {name for name in names if not re.search(rf"private\.{name}\b", tests)} == {"_Function"}


def test_transforms():
    assert not private.are_transforms_active()
    assert not private.is_transform_wrapper(torch.ones(2))
    assert seen_under_vmap(lambda x: private.are_transforms_active() and private.is_transform_wrapper(x))
    assert seen_under_vmap(lambda x: private.is_watched())


def test_only_tracers_and_transforms_hide_values():
    assert seen_under_vmap(lambda x: private.hides_values())
    with FlopCounterMode(display=False):
        assert private.is_watched() and not private.hides_values()
    with torch._subclasses.FakeTensorMode():
        assert private.hides_values()


def test_a_tracer_that_runs_before_dispatch_is_seen():
    seen, questions = [], (private.is_traced_before_dispatch, private.is_watched, private.hides_values)
    make_fx(lambda: seen.extend(ask() for ask in questions), pre_dispatch=True)()
    assert seen == [True] * 3 and not any(ask() for ask in questions)


@needs_gpu
def test_allocation():
    tensor = private.empty_on_the_current_gpu((2, 3), (3, 1), torch.float16)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda) == ((2, 3), (3, 1), torch.float16, True)


def test_bare_apply():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.bare_apply(Doubling)(x), x) == (2,)


def test_batched_gradients():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.is_legacy_batched(gradient)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_the_samples_of_batched_gradients():
    x = torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: private.legacy_batch(private.legacy_samples(gradient).flip(0)))
    assert torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)[0].tolist() == [[0, 2], [2, 0]]


def test_dispatch_modes():
    assert (private.dispatch_mode_count(), private.dispatch_modes(), private.is_watched()) == (0, [], False)
    with FlopCounterMode(display=False) as counter:
        assert (private.dispatch_mode_count(), private.is_watched()) == (1, True)
        assert [mode.counter for mode in private.dispatch_modes()] == [counter]


def test_forward_mode():
    assert not private.is_in_forward_mode()
    with forward_ad.dual_level():
        assert private.is_in_forward_mode() and private.is_watched()


def test_a_function_hides_tangents():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return torch.tensor(private.sees_tangents())

    assert not private.sees_tangents()
    with forward_ad.dual_level():
        assert private.sees_tangents() and not Asks.apply()


def test_stepping_outside_a_jvp():
    def function(x):
        assert private.is_only_under_jvp() and not seen_under_vmap(lambda _: private.is_only_under_jvp())
        primal, tangent = private.primal_and_tangent(x)
        with private.outside_jvp():
            assert not private.is_watched() and (primal.tolist(), tangent.tolist()) == ([1], [2])
        return forward_ad.make_dual(primal, 2 * tangent)

    assert not private.is_only_under_jvp()
    assert torch.func.jvp(function, (torch.ones(1),), (torch.full((1,), 2.0),)) == (1, 4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_hiding_from_the_jit_tracer():
    def function(x):
        with private.unseen_by_jit():
            assert type(x.shape[0]) is int
        return x + x.shape[0]

    assert torch.jit.trace(function, torch.zeros(1))(torch.zeros(2)).tolist() == [2, 2]


def test_a_check_that_a_compiler_can_put_off():
    private.check_when_run(True)
    with pytest.raises(RuntimeError):
        private.check_when_run(False)


def test_trees():
    leaves, structure = private.tree_flatten({"a": (1, 2)})
    assert private.tree_unflatten(leaves[::-1], structure) == {"a": (2, 1)}


def test_saved_tensor_hooks():
    assert not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_the_jit_tracer_watches():
    assert (
        torch.jit.trace(lambda x: x + int(private.is_watched()), torch.zeros(1), check_trace=False)(torch.zeros(1)) == 1
    )


def test_compiling_is_not_exporting():
    class Asks(torch.nn.Module):
        def forward(self, x):
            return x + private.is_exporting() + 2 * private.is_watched() + 4 * private.are_transforms_active()

    x = torch.zeros(1)
    compiled, exported = torch.compile(Asks(), backend="eager", fullgraph=True), torch.export.export(Asks(), (x,))
    assert [int(run(x)) for run in (Asks(), compiled, exported.module())] == [0, 2, 3]


@pytest.mark.parametrize("setting", [{"activation_memory_budget": 0.5}, {"aggressive_recomputation": True}])
def test_recomputation(setting):
    from torch._functorch import config

    assert not private.recomputes_to_save_memory()
    with config.patch(setting):
        assert private.recomputes_to_save_memory()


def test_autocast():
    assert not private.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert private.is_any_autocast_enabled()


def test_determinism():
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        for wanted in (True, False):
            torch.use_deterministic_algorithms(wanted)
            assert private.is_deterministic() is wanted


def test_asserting_a_tensor():
    private.assert_async(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="does not hold"):
        private.assert_async(torch.tensor(False), "does not hold")


def test_writing_several_tensors():
    tensors = [torch.ones(1), torch.ones(2)]
    private.foreach_copy_(tensors, [torch.tensor([2.0]), torch.tensor([3.0, 4.0])])
    assert torch.cat(tensors).tolist() == [2, 3, 4]
    private.foreach_zero_(tuple(tensors))
    assert torch.cat(tensors).tolist() == [0, 0, 0]


def test_facts_of_a_tensor():
    x = torch.zeros(2, 3)
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(x)
    before = private.version_of(x)
    x[0].add_(1)
    assert private.version_of(x) > before


def test_a_storage_at_an_address():
    x = torch.arange(4, dtype=torch.uint8)
    assert private.storage_at(x.data_ptr() + 1, x.device, 2).tolist() == [1, 2]


def test_subclass_functions():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(1).as_subclass(Marked)
    with private.without_subclass_functions():
        assert type(x + 1) is torch.Tensor
    assert type(x + 1) is Marked


def test_unregistering_a_library():
    library = torch.library.Library("attn_private_test", "DEF")
    library.define("nothing() -> ()")
    assert hasattr(torch.ops.attn_private_test, "nothing")
    private.unregister(library)
    assert not hasattr(torch.ops.attn_private_test, "nothing")


def test_pytrees():
    class Box:
        content = 3

    private.register_pytree_node(
        Box,
        lambda box: ([box.content], None),
        lambda children, _: Box(),
        flatten_with_keys_fn=lambda box: ([(private.GetAttrKey("content"), box.content)], None),
    )
    [(path, leaf)], _ = pytree.tree_flatten_with_path(Box())
    assert (pytree.keystr(path), leaf) == (".content", 3)


def test_jagged_tensors():
    assert (private.ragged_dim(jagged()), private.ragged_dim(jagged().transpose(1, 2))) == (1, 2)
    bounds = {"min_seqlen": 2, "max_seqlen": 3}
    assert private.known_length_bounds(jagged(**bounds)) == bounds
    assert private.known_length_bounds(jagged()) == dict.fromkeys(bounds)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_strided_nested_tensors():
    nested, values = torch.nested.nested_tensor([torch.zeros(2, 4), torch.zeros(3, 4)]), torch.arange(20.0).view(5, 4)
    assert private.nested_lengths(nested) == [2, 3]
    assert all(map(torch.equal, private.nested_like(nested, values).unbind(), values.split([2, 3])))


@needs_gpu
def test_the_current_device_and_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert private.current_device() == torch.cuda.current_device()
        assert private.current_stream(private.current_device()) == stream.cuda_stream


def test_dynamo_infers_shapes_only_while_it_traces():
    answers = []

    @torch.compiler.allow_in_graph
    def asks(x):
        answers.append((private.is_dynamo_inferring_shapes(), private.example_of(x.shape[0])))
        return x + 1

    torch.compile(lambda x: asks(x), backend="eager", fullgraph=True, dynamic=True)(torch.ones(5))
    assert (answers[0], answers[-1]) == ((True, 5), (False, 5))
    assert type(answers[0][1]) is int


def test_never_compiled():
    @private.never_compiled
    def outer(x):
        return (lambda: (x + 1, torch.compiler.is_compiling()))()[1]

    def given_up(x):
        for _ in range(1):
            torch._dynamo.graph_break()
            found = outer(x)
        return found

    assert torch.compile(given_up, backend="eager")(torch.ones(1)) is False


def test_functions_traced_since():
    found = []

    @torch.compiler.allow_in_graph
    def asks(x):
        if private.is_dynamo_inferring_shapes():
            found.append(list(private.functions_traced_since(torch.sin)))
        return x + 1

    torch.compile(lambda x: asks(torch.cos(torch.sin(torch.exp(x)))), backend="eager", fullgraph=True)(torch.ones(5))
    assert found[0] == ["cos"]


def test_unwatched_operations_reach_no_mode():
    with FlopCounterMode(display=False) as counter, torch.device("meta"), private.unwatched():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_cpu
    assert counter.get_total_flops() == 0


def test_gradients_can_be_recorded_inside_an_op():
    @torch.library.custom_op("attn_tests::slope_of_square", mutates_args=())
    def slope_of_square(x: torch.Tensor) -> torch.Tensor:
        with private.as_outside_an_op(), torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(torch.vmap(torch.square)(leaf[None]), leaf)[0]

    with FlopCounterMode(display=False):
        assert slope_of_square(torch.tensor(3.0)) == 6


def test_a_compiled_checkpoint_may_have_side_effects():
    notes = []

    def noting(x):
        return private.call_with_side_effects(lambda x: notes.append(1) or x * 2, x)

    compiled = torch.compile(lambda x: checkpoint(noting, x, use_reentrant=False), backend="eager", fullgraph=True)
    assert (compiled(torch.ones(())), notes) == (2, [1])
