"""xformers' op classes and their records. An op names one of xformers' kernels; to attn, each means "choose for me"."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import attn
from attn.api.arguments import KV, AnyBackend, Bias
from attn.core.checks import FLOAT_DTYPES

# Programs build one of each type that an op lists, so the list leaves out attn's own.
_XFORMERS_MASKS = "LowerTriangular", "LocalAttention", "BlockDiagonal", "PagedBlockDiagonal"


@dataclass
class Inputs:
    """The arguments of one call, as an op's `supports` and `apply` take them."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Bias = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _arguments(self) -> tuple[Tensor, KV, KV, Bias, float, float | None]:
        return self.query, self.key, self.value, self.attn_bias, self.p, self.scale


@dataclass
class Context:
    """What a forward op hands to the backward op."""

    lse: Tensor
    out: Tensor
    op_bw: "type[AttentionBwOpBase] | None" = None
    rng_state: Tensor | None = None  # the dropout seed


@dataclass
class Gradients:
    """What a backward op returns. `db` is the gradient of a tensor bias."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None


class AttentionOpBase(AnyBackend):
    """The attributes say what attn can do, which is the same under every name."""

    NAME: ClassVar[str]
    SUPPORTED_DEVICES: ClassVar[set[str]] = {"cuda", "cpu", "mps"}
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (0, 0)  # plain PyTorch serves the GPUs that no kernel does
    CUDA_MAXIMUM_COMPUTE_CAPABILITY = None
    SUPPORTED_DTYPES: ClassVar[set[torch.dtype]] = set(FLOAT_DTYPES)
    SUPPORTED_MIN_K = 1
    SUPPORTED_MAX_K = math.inf
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[tuple[type, ...]] = (
        type(None),
        Tensor,
        *(kind for name, kind in vars(attn.bias).items() if name.startswith(_XFORMERS_MASKS)),
    )
    SUPPORTS_DROPOUT = True
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_BMGHK = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_PARTIAL = True
    VARLEN_LSE_PACKED = True

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        query, key, value = (torch.empty(1, *sizes, device="meta") for sizes in ((Mq, K), (Mkv, K), (Mkv, Kv)))
        return cls.not_supported_reasons(Inputs(query, key, value))

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """Some backend takes every call that is valid, so this is what is wrong with the arguments, if anything."""
        try:
            with torch.no_grad():
                attn.explain(*d._arguments(), op=cls, output_dtype=d.output_dtype)
        except ValueError as error:
            return [str(error)]
        return []


class AttentionFwOpBase(AttentionOpBase):
    # The tolerances that xformers publishes for its own kernels; projects use them in their tests.
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = {torch.float: 3e-4, torch.half: 4e-3, torch.bfloat16: 2e-2}
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = {torch.float: 2e-5, torch.half: 4e-4, torch.bfloat16: 5e-3}

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        options: dict[str, Any] = {"op": cls, "output_dtype": cls._output_dtype(inp)}
        if not (needs_gradient or inp.is_partial):
            return attn.memory_efficient_attention_forward(*inp._arguments(), **options), None
        seed = torch.randint(1 << 62, (1,), device=inp.device) if inp.p > 0 else None
        out, lse = attn.memory_efficient_attention_forward_requires_grad(*inp._arguments(), seed=seed, **options)
        return out, Context(lse, out, rng_state=seed)

    @classmethod
    def _output_dtype(cls, inp: Inputs) -> torch.dtype | None:
        return inp.output_dtype


class SplitKOpBase(AttentionFwOpBase):
    SPLIT_K: int | None = None  # only a label: attn picks its own

    @classmethod
    def get_operator(cls, splitk: int) -> type["SplitKOpBase"]:
        members = {"NAME": cls.NAME.replace("F@", f"{splitk}@"), "SPLIT_K": splitk, "__module__": cls.__module__}
        return type(f"FwOp_S{splitk}", (cls,), members)


class AttentionBwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = {torch.float: 9e-4, torch.half: 0.2, torch.bfloat16: 0.9}
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = {torch.float: 1e-4, torch.half: 2e-2, torch.bfloat16: 0.1}
    SUPPORTS_ATTN_BIAS_GRAD = True

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        quantized = ["quantized keys and values have no gradients"] if d.key.dtype is torch.int32 else []
        return quantized + super().not_supported_reasons(d)

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        arguments: tuple[Any, ...] = inp._arguments()
        return Gradients(*attn.attention_backward(grad, ctx.out, ctx.lse, *arguments, seed=ctx.rng_state)[:4])


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
