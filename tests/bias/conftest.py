import pytest


@pytest.fixture(autouse=True)
def _tables_on_the_cpu(request, monkeypatch):
    """Masks built with no device go to the GPU if there is one, which only the GPU tests want."""
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setattr("attn.bias._seqinfo._default_device", lambda: "cpu")
