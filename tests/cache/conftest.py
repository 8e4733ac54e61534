import contextlib
from unittest import mock

import pytest

from attn.cache import _run
from attn.core.lost_writes import raise_pending
from attn.core.prepared import CACHE
from tests.cache.plain import synchronize
from tests.harness.case import DEVICE, GPU


@pytest.fixture(params=["kernel", "torch"])
def device(request):
    """Where a test's tensors go. Its writes run in the Triton kernel, interpreted if need be, or in the twin."""
    if request.param == "torch":
        yield "cpu"
        return
    pytest.importorskip("triton")
    from attn.cache import _kernel

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(CACHE, clear=True))
        if not GPU:
            patches.enter_context(mock.patch.object(_run, "has_kernel", lambda device: True))
        launch = patches.enter_context(mock.patch.object(_kernel, "launch", wraps=_kernel.launch))
        yield DEVICE
    assert launch.called, "the kernel never ran"
    synchronize()
    raise_pending()  # the kernel noted no loss that the test did not ask for
