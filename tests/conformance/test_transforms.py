"""Every backend under PyTorch's compiler, exporter, autocast and vmap. `tests/ops` has the details, on one."""

import pytest
import torch

import attn
from tests.harness import DEVICE, Case, assert_accurate, make_inputs, on_backends, route, run

CASE = Case(queries=20, right=0, gradients=("query", "key", "value"))
attention = attn.memory_efficient_attention


def compiled(**keywords):
    torch.compiler.reset()
    return torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")(**keywords)


def exported(query, key, value, **options):
    class Module(torch.nn.Module):
        def forward(self, query, key, value):
            return attention(query, key, value, **options)

    return torch.export.export(Module(), (query, key, value)).module()(query, key, value)


def autocast(query, key, value, **options):
    with torch.autocast(DEVICE.type, query.dtype):
        return attention(query.float(), key, value.float(), **options)


def mapped(query, key, value, **options):
    """The query twice, on keys and values that are not mapped."""
    with torch.set_grad_enabled(query.requires_grad):
        out, lse = torch.vmap(lambda each: attention(each, key, value, **options))(torch.stack((-query, query)))
    return out[1], lse[1]


@pytest.mark.parametrize("attend", [compiled, exported, autocast, mapped])
@on_backends(CASE)
def test_both_passes(case, backend, attend):
    inputs = make_inputs(case)
    assert_accurate(run(case, backend, inputs, attend), route(case, backend).case, inputs, label=backend)
