"""attn as vLLM's `CUSTOM` attention backend. vLLM imports this module in every process, so it loads nothing more."""

from typing import Any

__all__ = ["register"]


def register() -> None:
    """Makes attn the backend that `attention_backend="CUSTOM"` chooses, in this process."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def _register_unless_taken() -> None:
    """The plugin's entry point. A user who has filled the slot keeps their own backend."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register()


def __getattr__(name: str) -> Any:
    """There is one slot, and vLLM wants MLA from another class. It asks for `Backend` as it builds the model."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from attn.integrations.vllm._backends import backend_for_model

    return backend_for_model()
