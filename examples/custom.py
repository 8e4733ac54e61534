"""Trains one attention layer with a pattern and a learned table of relative positions, and draws both.

The task is to repeat the token from a fixed distance back. Tokens carry no position, so only the table can solve it.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import attn
from attn.bias import AttentionBias, FunctionMask, LowerTriangularMask

VOCABULARY, HEADS, HEAD_DIM = 32, 2, 32
WINDOW, STRIDE, LAG = 24, 32, 7


def near_or_landmark(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i - j < WINDOW) | (j % STRIDE == 0)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = HEADS * HEAD_DIM
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.to_qkv = nn.Linear(width, 3 * width)
        self.to_logits = nn.Linear(width, VOCABULARY)
        self.table = nn.Parameter(torch.zeros(HEADS, WINDOW + 1))  # the last entry is for all that lies further back

    def relative(self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + self.table[h, (i - j).clamp(0, WINDOW)]

    def forward(self, tokens: Tensor, mask: AttentionBias) -> Tensor:
        query, key, value = self.to_qkv(self.embedding(tokens)).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        out = attn.memory_efficient_attention(query, key, value, mask, score_mod=self.relative)
        return self.to_logits(out.flatten(2))


def train(model: Model, mask: AttentionBias, length: int, steps: int) -> None:
    device = model.table.device
    others = [parameter for parameter in model.parameters() if parameter is not model.table]
    optimizer = torch.optim.Adam([{"params": others}, {"params": [model.table], "lr": 0.2}], lr=0.005)
    for step in range(1, steps + 1):
        tokens = torch.randint(VOCABULARY, (4, length), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(tokens, mask)[:, LAG:].mT, tokens[:, :-LAG])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def draw(model: Model, mask: AttentionBias, length: int, path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    pattern, table = figure.subplots(1, 2)
    attn.bias.plot(mask, (length, length), ax=pattern)
    table.plot(model.table.detach().cpu().T, marker=".")
    table.set(title="The table of each head", xlabel="i - j", ylabel="added to the score")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=160)
    parser.add_argument("--picture", type=Path, default=Path("custom.png"))
    options = parser.parse_args(arguments)
    if options.length <= LAG:
        parser.error(f"--length must be above {LAG}")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mask = LowerTriangularMask() & FunctionMask(near_or_landmark, options.length, options.length, device=device)
    model = Model().to(device)
    train(model, mask, options.length, options.steps)
    print(f"the answer lies {LAG} tokens back, and the heads look {model.table.argmax(1).tolist()} back")
    draw(model, mask, options.length, options.picture)
    print(f"drew the mask and the table in {options.picture}")


if __name__ == "__main__":
    main()
