"""xformers' switch for FlashAttention-3. It is remembered, and changes nothing."""

_use_fa3 = True


def _get_use_fa3() -> bool:
    return _use_fa3


def _set_use_fa3(use_flash_attention3: bool) -> None:
    global _use_fa3
    _use_fa3 = use_flash_attention3
