"""torch's `context_parallel(...)`, which shards the sequence and then patches only its own SDPA."""

from types import FunctionType

from torch.nn import functional


def refuse_context_parallel() -> None:
    # The patch is the one sign of the context that needs no private name.
    sdpa: object = functional.scaled_dot_product_attention
    if type(sdpa) is FunctionType and "torch.distributed" in str(sdpa.__module__):
        raise ValueError(
            "inside torch's context_parallel(...) attn would see only this rank's keys: "
            "use attn.distributed.context_parallel_attention"
        )
