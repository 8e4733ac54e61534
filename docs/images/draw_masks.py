"""Draws masks.png, the picture in masks.md."""

from pathlib import Path

import torch
from matplotlib import pyplot

from attn import bias

pages = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
MASKS = {
    "causal": bias.LowerTriangularMask(),
    "window": bias.LocalAttentionFromBottomRightMask(3, 1),
    "packed": bias.BlockDiagonalCausalMask.from_seqlens([3, 5, 4]),
    "left padding": bias.SequenceMask(key_starts=torch.tensor([4], dtype=torch.int32), causal=True),
    "causal + ALiBi": bias.LowerTriangularMask() + bias.ALiBi(torch.tensor([0.5])),
    "padded": bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 3, 1], 4, [3, 4, 2]),
    "gappy": bias.BlockDiagonalGappyKeysMask.from_seqlens([2, 2, 2], [6, 0, 4, 12], [5, 3, 4]),
    "paged": bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([3, 3], [5, 6], pages, 3),
}
DECODING = ("padded", "gappy", "paged")

figure, axes = pyplot.subplots(2, 4, figsize=(8, 4.2), layout="constrained")
for name, ax in zip(MASKS, axes.flat, strict=True):
    bias.plot(MASKS[name], (6 if name in DECODING else 12, 12), ax=ax).set(title=name, xlabel="", ylabel="")
figure.supxlabel("key")
figure.supylabel("query")
figure.savefig(Path(__file__).with_name("masks.png"), dpi=90, metadata={"Software": None})
