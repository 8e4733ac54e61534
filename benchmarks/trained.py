"""Q and K from a trained model on real text. Their scores are peaked and drift along a row, unlike random ones."""

from pathlib import Path

import torch
from torch import Tensor

from benchmarks.attempts import Refused
from benchmarks.installed import NOT_INSTALLED, folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (3, 14, 25)
TOKENS = 4096
FILE = "trained-qk.pt"


def capture(path: Path) -> None:
    """Runs the model on Python's own documentation, on the CPU, and saves [1, tokens, heads, 64] tensors by layer."""
    from pydoc_data.topics import topics

    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    saved = {}

    def saving(module, query, key, value, *_, **__):
        if module.layer_idx in LAYERS:
            saved[module.layer_idx] = [x.transpose(1, 2).bfloat16().contiguous() for x in (query, key)]
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("saving", saving)
    text = "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=TOKENS, return_tensors="pt")
    with torch.no_grad():
        AutoModel.from_pretrained(MODEL, attn_implementation="saving", dtype=torch.float32)(tokens.input_ids)
    torch.save(saved, path)


def fill(query: Tensor, key: Tensor, layer: int) -> None:
    """Repeats the model's heads as far as needed. A wider head joins the features of neighbouring ones."""
    if not (path := folder() / FILE).exists():
        raise Refused(f"{NOT_INSTALLED}: there is no {path}")
    queries, keys = (x[:, : query.shape[1]].to(query.device) for x in torch.load(path)[layer])
    keys = keys.repeat_interleave(queries.shape[2] // keys.shape[2], 2)
    heads = torch.arange(query.shape[2], device=query.device)
    for target, source in ((query, queries), (key, keys)):
        for shift, features in enumerate(target.split(source.shape[3], 3)):
            features.copy_(source[:, :, (heads - shift) % source.shape[2]])
