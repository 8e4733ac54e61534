"""`memory_efficient_attention` and its siblings.

`p` defaults to an int: under `dynamic=True` a float default becomes a graph input, which breaks a
`nested_compile_region` that is called twice.
"""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from attn import ops
from attn.api import huge_fill
from attn.api.arguments import KV, Bias, Op, checked_probability, make_call, unchecked_call
from attn.api.scale import with_number_for_scale
from attn.api.scored import run_scored, takes_score_mod
from attn.api.seed import draw_seed
from attn.bias._terms import with_one_bias
from attn.core import checks
from attn.core.blockscaled import Precision
from attn.core.dropout import SEED_OFFSET
from attn.core.problem import Outputs
from attn.core.symbolic import as_node, has_proxy
from attn.ops import AttentionGradients, Call
from attn.ops.checks import check_call
from attn.ops.residual import with_residual
from attn.scores.tracing import ScoreFunction


@overload
def memory_efficient_attention(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
) -> Tensor: ...


@overload
def memory_efficient_attention(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor]: ...


def memory_efficient_attention(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes dropout(softmax(scale * query @ key.T + bias)) @ value in memory linear in the lengths.

    In the shapes, B is the batch, Mq and Mk count the queries and keys, H the heads, G groups of heads, and K is the
    head dim. Query, key and value have one float dtype and one device.

    Args:
        query: [B, Mq, K], [B, Mq, H, K] or [B, Mq, G, H, K], with any strides.
        key: The same layout with Mk rows. Its heads may be any divisor of H. For inference it may be a
            `QuantizedKV`.
        value: Like `key`, with its own head dim Kv.
        attn_bias: A mask from `attn.bias`, or a tensor that broadcasts to [B, (G,) (H,) Mq, Mk]:
            a float one is added to the scores, and a bool one keeps the keys where it is True.
        p: The dropout probability. It applies whenever it is above 0.
        scale: K ** -0.5 if None. It may be a 0-d tensor, and then gets its gradient.
        op: "split_k", "cuda_tiled", "rocm_qr", "triton_tiled" or "reference", or a (forward, backward) pair of them.
            None chooses the fastest that fits.
        output_dtype: The query's if None.
        softcap: Replaces each scaled score s by softcap * tanh(s / softcap), before the bias.
        sinks: One logit for each head, added to the denominator of its rows.
        return_lse: Also return each row's log-sum-exp, [B, (G,) H, Mq]. It is differentiable.
        out: A tensor to write the result into, when no gradient is needed.
        batch_invariant: Give each sequence the same bits alone or in any batch, at some cost in speed.
        precision: "fp8" or "int8_fp8" multiplies in 8 bits, for inference: faster on Hopper, and less accurate.
        score_mod: `score_mod(score, b, h, i, j)` replaces each score, after the bias and before the mask. The
            tensors that it captures get their gradients.
        deterministic: Whether the backward pass must give the same bits on every run. None follows
            `torch.use_deterministic_algorithms`.

    Returns:
        The output, shaped like `query` with head dim Kv, or (output, lse). A row that sees no key is 0.

    Raises:
        ValueError: If an argument is invalid, or the backend that `op` names cannot run the call. Lengths and page
            ids that only a GPU holds are not waited for: if they are invalid, the affected rows are NaN.
        NotImplementedError: If no backend can run a valid call.
    """
    if has_proxy(query, key, value):
        return as_node(memory_efficient_attention, locals())
    if scale is not None and type(scale) is not float:
        query, scale = with_number_for_scale(query, scale)
    call = unchecked_call(
        query, key, value, attn_bias, p, scale, op, output_dtype, softcap, sinks, bool(return_lse), out,
        batch_invariant, precision, deterministic, score_mod is not None,
    )  # fmt: skip
    if score_mod is not None:
        outputs = Outputs(*run_scored(_attend, score_mod, call, out))
    else:
        outputs = ops.forward(call, out, return_lse) if call.p == 0 else _attend(call, out)
    return _with_lse(outputs) if return_lse else outputs.out


@takes_score_mod
def _attend(call: Call, out: Tensor | None) -> Outputs:
    if out is not None and call.needs_gradient:
        raise ValueError("out cannot be used when score_mod captures a tensor that requires grad: use torch.no_grad()")
    if call.p > 0 and call.seed is None:
        check_call(call, out)
        call = call._replace(seed=draw_seed(call.query.device))
    return ops.forward(call, out)


def memory_efficient_attention_forward(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    score_mod: ScoreFunction | None = None,
) -> Tensor:
    """`memory_efficient_attention` for inference: the result never requires grad."""
    if has_proxy(query, key, value):
        return as_node(memory_efficient_attention_forward, locals())
    # Cheaper by half than entering torch.no_grad(), and decoding calls this once a layer.
    with torch.set_grad_enabled(False):
        return memory_efficient_attention(
            query,
            key,
            value,
            attn_bias,
            p,
            scale,
            op=op,
            output_dtype=output_dtype,
            softcap=softcap,
            sinks=sinks,
            out=out,
            batch_invariant=batch_invariant,
            precision=precision,
            score_mod=score_mod,
        )


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
    score_mod: ScoreFunction | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the (output, lse) that a backward pass run by hand needs. Autograd records nothing.

    Dropout needs `seed`, one int64 on the query's device, which `attention_backward` must be given too.
    """
    with torch.no_grad():
        scored = score_mod is not None
        call = make_call(query, key, value, attn_bias, p, scale, op, output_dtype, softcap, sinks, True, scored=scored)
        call = _with_seed(call, seed)
        return _with_lse(
            ops.forward(call) if score_mod is None else Outputs(*run_scored(_attend, score_mod, call, None))
        )


def memory_efficient_attention_partial(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    sinks: None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, as a differentiable (output, lse) that `merge_attentions` combines with others.

    The arguments are those of `memory_efficient_attention`, except that `p` must be 0 and sinks go to the merge.
    The output has the query's dtype: pass `output_dtype=torch.float32` to round only once, after the merge.
    """
    if sinks is not None:
        raise ValueError("sinks must be None, or every part would count them: pass them to merge_attentions")
    if checked_probability(p) > 0:
        raise NotImplementedError(f"partial attention has no dropout, but p is {p}")
    return memory_efficient_attention(
        query,
        key,
        value,
        attn_bias,
        p,
        scale,
        op=op,
        output_dtype=output_dtype,
        softcap=softcap,
        return_lse=True,
        out=out,
        batch_invariant=batch_invariant,
        precision=precision,
        score_mod=score_mod,
        deterministic=deterministic,
    )


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    softcap: float | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (dq, dk, dv), given the gradient of the output and the results of a forward pass that was run by hand.

    `output` and `lse` come from `memory_efficient_attention_forward_requires_grad`, and the other arguments must be
    those that it was given. `attention_backward` also gives the other gradients, and takes dropout.
    """
    options: dict[str, Any] = {"op": op, "softcap": softcap, "score_mod": score_mod, "deterministic": deterministic}
    return attention_backward(grad, output, lse, query, key, value, attn_bias, p, scale, **options)[:3]


def attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0,
    scale: float | None = None,
    *,
    op: Op = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    grad_lse: Tensor | None = None,
    seed: Tensor | None = None,
    score_mod: ScoreFunction | None = None,
    deterministic: bool | None = None,
) -> AttentionGradients:
    """The backward pass, run by hand. Autograd records nothing.

    `output` and `lse` may cover more keys than `key` does, as in ring attention. Then dk and dv are exact for
    these keys, and dq is their share of the sum.

    Args:
        grad: The gradient of the output.
        output, lse: The results of `memory_efficient_attention_forward_requires_grad`. The arguments that the two
            functions share must be the same.
        grad_lse: The gradient of the LSE, if the loss uses it.
        seed: The forward pass's, if `p` is above 0.

    Returns:
        dq, dk and dv; dbias if `attn_bias` holds a float tensor that requires grad; dsinks if there are sinks.
        The gradient of a bias [B, G * H, Mq, Mk] has G and H apart.
    """
    checks.check_dense("key", key)
    checks.check_dense("value", value)
    # With grad mode on, the call notes whether the bias requires grad.
    with torch.enable_grad():
        options: dict[str, Any] = {"deterministic": deterministic, "scored": score_mod is not None}
        call = make_call(query, key, value, attn_bias, p, scale, op, None, softcap, sinks, True, **options)
    checks.check_float_tensor("grad", grad, call.out_shape, query.device)
    checks.check_float_tensor("output", output, call.out_shape, query.device)
    checks.check_float_tensor("lse", lse, call.lse_shape, query.device)
    if grad_lse is not None:
        checks.check_float_tensor("grad_lse", grad_lse, call.lse_shape, query.device)
    if call.mask.second_bias is not None and call.mask.second_bias.requires_grad:  # dbias is that of their sum
        call = call._replace(mask=with_one_bias(call.mask))
    call = _with_seed(call, seed)._replace(out_dtype=output.dtype, needs_gradient=True)
    tensors = grad, output, lse, grad_lse
    if score_mod is None:
        return AttentionGradients(*_backward(call, *tensors))
    with torch.enable_grad():  # so that a captured tensor is seen to require grad
        return AttentionGradients(*run_scored(_backward, score_mod, call, *tensors, learns=False))


@takes_score_mod
def _backward(call: Call, grad: Tensor, output: Tensor, lse: Tensor, grad_lse: Tensor | None) -> Any:
    if call.score_mod is not None:
        if call.score_mod.learned:
            raise NotImplementedError(
                "score_mod captures a tensor that requires grad, but a backward pass run by hand has no place for its "
                "gradient: detach it, or use autograd"
            )
        check_call(call)
    with torch.no_grad():
        dlse = None if grad_lse is None else grad_lse.to(call.lse_dtype)
        lse = lse.to(call.lse_dtype)
        residual, grad = huge_fill.residual_for_backward(call, output, lse, grad, dlse)
        return ops.backward(call, Outputs(output, lse, residual), grad, dlse)[:5]


def _with_seed(call: Call, seed: Tensor | None) -> Call:
    if call.p == 0:
        return call
    if seed is None:
        raise NotImplementedError(
            f"dropout (p={call.p}) in a pass run by hand needs seed=, the same for "
            "memory_efficient_attention_forward_requires_grad and attention_backward"
        )
    checks.check_seed(seed, call.query.device)
    return call._replace(seed=seed.reshape(1) + SEED_OFFSET)


def _with_lse(outputs: Outputs) -> tuple[Tensor, Tensor]:
    assert outputs.lse is not None
    return outputs.out, with_residual(outputs.lse, outputs.lse_residual)
