import pytest

from attn.jit import compiler


@pytest.fixture(scope="session")
def nvrtc():
    try:
        return compiler.nvrtc()
    except Exception as error:
        pytest.skip(f"needs CuPy and NVRTC: {error}")
