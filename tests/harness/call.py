"""Turns a `Case` into the arguments that a user would pass."""

import itertools

import torch

import attn
from tests.harness.formulas import function_of, names_in

FAR = 2**31 - 1


def arguments(case, inputs):
    """The tensors that need gradients, by name, and the keywords of `memory_efficient_attention`."""
    tensors = inputs.differentiable
    for name in ("query", "key", "value"):
        tensors[name] = restrided(tensors[name], case.strides)
    if inputs.bias is not None and case.strides == "unaligned":
        tensors["bias"] = restrided(inputs.bias, case.strides)
    tensors = {name: tensor.detach().requires_grad_(name in case.gradients) for name, tensor in tensors.items()}

    keywords = {name: in_layout(case, tensors[name]) for name in ("query", "key", "value")}
    if case.layout == "expanded":
        for name in ("key", "value"):
            keywords[name] = keywords[name].expand(-1, -1, -1, keywords["query"].shape[3], -1)
    keywords |= {
        "attn_bias": _combined(case, inputs, tensors.get("bias")),
        "p": case.p,
        "scale": case.scale,
        "softcap": case.softcap,
        "sinks": tensors.get("sinks"),
        "output_dtype": case.output_dtype,
    }
    if case.score_mod is not None:
        keywords["score_mod"] = function_of(case.score_mod, "s, b, h, i, j", inputs.captured | tensors)
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}, keywords


def in_layout(case, tensor, dimension=2):
    """Splits or drops the dimension of heads."""
    if case.layout == "BMHK":
        return tensor
    if case.layout == "BMK":
        return tensor.squeeze(dimension)
    groups = 2 if case.layout == "BMGHK" else case.kv_heads or case.heads
    groups = min(groups, tensor.shape[dimension])  # a broadcast bias has one head
    return tensor.unflatten(dimension, (groups, tensor.shape[dimension] // groups))


def restrided(tensor, strides):
    """The same values as a view into a larger buffer, which is NaN elsewhere."""
    *outer, heads, width = tensor.shape
    match strides:
        case "contiguous":
            return tensor
        case "transposed":
            return tensor.transpose(1, 2).contiguous().transpose(1, 2)
        case "fused":
            view = tensor.new_full((*outer, 3, heads, width), torch.nan)[:, :, 1]
        case "every_other":
            view = tensor.new_full((*outer, heads, 2 * width), torch.nan)[..., ::2]
        case "unaligned":
            view = tensor.new_full((*outer, heads, width + 8), torch.nan)[..., 3 : width + 3]
    return view.copy_(tensor)


def _combined(case, inputs, bias):
    combined = mask_of(case, inputs)
    for mask in _block_masks(case, inputs):
        combined = mask if combined is None else combined & mask
    alibi = None if inputs.slopes is None else attn.bias.ALiBi(inputs.slopes)
    for term in (alibi, None if bias is None else in_layout(case, bias, 1)):
        if term is not None:
            combined = term if combined is None else combined + term
    if inputs.keep is None:
        return combined
    keep = in_layout(case, inputs.keep, 1)
    if isinstance(combined, torch.Tensor):  # two tensors need a mask object to hold them
        combined = attn.bias.SequenceMask() + combined
    return keep if combined is None else combined & keep


def _block_masks(case, inputs):
    if case.rule is not None:
        rule, names = function_of(case.rule, "b, h, i, j", inputs.captured), names_in(case.rule)
        batch, heads = len(case.q_lengths) if "b" in names else None, case.heads if "h" in names else None
        yield attn.bias.FunctionMask(rule, *case.longest, batch=batch, heads=heads, device=inputs.query.device)
    if inputs.blocks is not None:
        yield attn.bias.BlockSparseMask(in_layout(case, inputs.blocks, 1), case.block_size)


def mask_of(case, inputs):
    """The xformers class that says what `case` says, or else a mask made from device tensors."""
    if not case.ragged and case.left is None and case.right is None and case.offset == 0:
        return None
    named = None if case.offset != 0 else _packed_mask(case, inputs) if case.ragged else _batched_mask(case)
    return _mask_from_tensors(case, inputs) if named is None else named


def _rule(case):
    if case.left is None and case.right is None:
        return "all"
    rule = "window" if case.right != 0 else "causal" if case.left is None else "causal window"
    return f"top-left {rule}" if case.top_left else rule


def _sides(case):
    return [FAR if side is None else side for side in (case.left, case.right)]


def _batched_mask(case):
    match _rule(case):
        case "top-left causal":
            return attn.bias.LowerTriangularMask()
        case "causal":
            return attn.bias.LowerTriangularFromBottomRightMask()
        case "causal window":
            return attn.bias.LowerTriangularFromBottomRightLocalAttentionMask(case.left + 1)
        case "window":
            return attn.bias.LocalAttentionFromBottomRightMask(*_sides(case))


def _packed_mask(case, inputs):
    if not case.packed:
        return None
    bias, device, rule = attn.bias, inputs.query.device, _rule(case)
    nq, nk, starts = case.q_lengths, case.k_lengths, case.k_starts
    surplus = max(q - k for q, k in zip(nq, nk, strict=True))

    if case.cache is None:
        mask = bias.BlockDiagonalMask.from_seqlens(nq, nk, device=device)
        match rule:
            case "all":
                return mask
            case "top-left causal":
                return mask.make_causal()
            case "top-left causal window" if surplus <= case.left:
                return mask.make_local_attention(case.left + 1)
            case "causal" if surplus <= 0:
                return mask.make_causal_from_bottomright()
            case "causal window" if surplus <= 0:
                return mask.make_local_attention_from_bottomright(case.left + 1)
    elif rule in ("all", "causal"):
        if case.cache == "padded":
            classes = bias.BlockDiagonalPaddedKeysMask, bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
            where = (case.padding, nk)
        elif not case.paged:
            classes = bias.BlockDiagonalGappyKeysMask, bias.BlockDiagonalCausalWithOffsetGappyKeysMask
            where = ([*starts, inputs.key.shape[1]], nk)
        elif case.cache == "paged_gappy":
            classes = bias.PagedBlockDiagonalGappyKeysMask, bias.PagedBlockDiagonalCausalWithOffsetGappyKeysMask
            where = (starts, nk, inputs.block_tables, case.page_size)
        else:
            classes = bias.PagedBlockDiagonalPaddedKeysMask, bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
            where = (nk, inputs.block_tables, case.page_size)
        return classes[rule == "causal"].from_seqlens(nq, *where, device=device)
    elif case.cache == "padded" and not case.top_left:
        if rule == "causal window":
            local = bias.BlockDiagonalCausalLocalAttentionPaddedKeysMask
            return local.from_seqlens_local(nq, case.padding, nk, case.left + 1).to(device)
        local = bias.BlockDiagonalLocalAttentionPaddedKeysMask
        return local.from_seqlens_local(nq, case.padding, nk, *_sides(case)).to(device)


def _mask_from_tensors(case, inputs):
    def table(numbers):
        return torch.tensor(list(numbers), dtype=torch.int32, device=inputs.query.device)

    where = {}
    if case.packed:
        where["cu_seqlens_q"] = table(itertools.accumulate(case.q_lengths, initial=0))
    if case.packed and case.cache is None:
        where["cu_seqlens_k"] = table(itertools.accumulate(case.k_lengths, initial=0))
    elif case.ragged:
        where |= {"key_starts": table(case.k_starts), "key_lengths": table(case.k_lengths)}
    if case.paged:
        where |= {"block_tables": inputs.block_tables, "page_size": case.page_size}
        if not any(case.k_starts):
            del where["key_starts"]

    if case.top_left:
        where["offset"] = table(case.offset) if isinstance(case.offset, tuple) else case.offset
    elif case.offset != 0:
        sequences = zip(case.offsets, case.q_lengths, case.k_lengths, strict=True)
        where["offset"] = table(offset + nk - nq for offset, nq, nk in sequences)
    return attn.bias.SequenceMask(**where, window_left=case.left, window_right=case.right)
