"""Every architecture of transformers that can be built tiny, with "attn" against "eager".

    python -m tests.integrations.sweep [model types ...]

Each model has random float32 weights, and gets the first kind of input that its eager form accepts. Its outputs are
compared on a plain batch, with attention weights, on a padded batch, and if it can generate, on steps of decoding.
"""

import collections
import contextlib
import copy
import gc
import inspect
import re
import resource
import signal
import sys
import warnings

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

import attn

VOCABULARY, LENGTH, TOLERANCE = 400, 12, 1e-3
MOST_PARAMETERS, MOST_SECONDS, MOST_BYTES = 3e7, 15, 5 << 30
FAILURES = "wrong", "crashes", "silent"

# Sizes, by the names that configs give them. None is ever raised.
DEPTHS = r"(?!num_feat_extract)(.*_)?(n|num)_(.*_)?layers?|(en|de)coder_layers|depth"
HEADS = r"(.*_)?(n|num)_(attention_|query_)?heads?|.*coder_attention_heads"
WIDTHS = r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size)|d_model|n_embd|dim|emb_dim|projection_(dim|size)"
LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|d_ff|n_inner|d_inner": 32,
    r"(moe_|n_|num_).*experts": 4,
    r"num_experts_per_tok(en)?|moe_(top)?_?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_nextn_predict_layers": 0,
    r"rotary_dim": 8,
    r"image_size": 384,
    r".*lora_rank": 16,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 4,
    r"index_(block_size|topk_blocks|kpool)|indexer_(budget|compress_ratio)": 2,
    r"max_position_embeddings|n_positions": 512,
    r"(mamba_)?chunk_size": 16,
}


# Tried in turn: a head dim (None is the model's own), and whether layers are dropped.
FORMS = [(16, True), (None, True), (64, True), (16, False), (None, False)]
# Some defaults leave these None.
UNSET = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "num_experts_per_tok": 2}

# Without these a default config has no attention layer, or cannot be built.
NEEDED = {
    "bamba": {"attn_layer_indices": [1]},
    "esm": {"pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["indexed_attention", "sliding_attention"],
        "index_num_heads": 1,
    },
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(options, head_dim=16, shallow=True):
    """A config's options, and those of the configs inside it."""
    small = {
        name: shrunk(value, head_dim, shallow) if isinstance(value, dict) else value for name, value in options.items()
    }
    small |= {name: value for name, value in UNSET.items() if options.get(name, 0) is None}
    sizes = {name: value for name, value in small.items() if type(value) is int and isinstance(name, str)}
    heads = next((value for name, value in sizes.items() if re.fullmatch(HEADS, name)), 1) or 1
    head_dim = head_dim or sizes.get("head_dim") or sizes.get("hidden_size", 0) // heads or 16
    limits = LIMITS | {r".*key_value_heads|.*_kv_heads?": 2, HEADS: 2, WIDTHS: 2 * head_dim, "head_dim|d_kv": head_dim}
    if shallow:
        limits |= {DEPTHS: 2, "num_kv_shared_layers": 0}
    for name, value in sizes.items():
        small[name] = min(value, next((most for each, most in limits.items() if re.fullmatch(each, name)), value))
        if re.search(r"token_(id|index)$|_idx?$", name) and value >= VOCABULARY:
            small[name] = VOCABULARY // 2 + value % (VOCABULARY // 2)
    if "mamba_d_head" in small:
        small["mamba_d_head"] = "auto"
    if "mamba_head_dim" in small and "mamba_num_heads" in small:
        small |= {"mamba_head_dim": 8, "mamba_num_heads": 8}
    for name, value in options.items() if shallow else ():
        if isinstance(value, list) and len(value) == options.get("num_hidden_layers") and len(value) > 2:
            small[name] = [value[0], next((each for each in value if each != value[0]), value[1])]
        elif name == "depths" and isinstance(value, list | tuple):
            small[name] = [min(each, 2) for each in value]
    return small


def build(kind, options, implementation):
    generates = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not options.get("is_encoder_decoder")
    maker = (
        transformers.AutoModelForCausalLM if generates and options.get("is_decoder", True) else transformers.AutoModel
    )
    config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(options))
    torch.manual_seed(0)
    model = maker.from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):  # scores far from uniform, so that a wrong mask shows
            nn.init.normal_(layer.weight, std=0.7 * max(layer.in_features, 1) ** -0.5)
    return model


def candidate_inputs(model):
    config, random = model.config, torch.Generator().manual_seed(1)
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    image = getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else list(side)[-2:])
    frames = 2 * getattr(config, "max_source_positions", 32)
    tokens = {"input_ids": torch.randint(3, 20, (2, LENGTH), generator=random)}
    shapes = [
        ("pixel_values", (2, *image)),
        ("pixel_values", (1, getattr(config, "num_frames", 2), *image)),
        ("pixel_values_videos", (1, getattr(config, "num_frames", 2), *image)),
        ("input_values", (2, 4000)),
        ("input_values", (2, 1, 4000)),
        ("input_values", (2, 64, 128)),
        *(("input_features", shape) for bins in (80, 128, 160) for shape in ((2, bins, frames), (2, 64, bins))),
    ]
    accepted = inspect.signature(model.forward).parameters
    decoder = {"decoder_input_ids": tokens["input_ids"][:, :7]} if "decoder_input_ids" in accepted else {}
    if "input_ids" in accepted:
        yield tokens | decoder
    if "grid_thw" in accepted:  # a tower that takes the patches of two images
        size, grids = config.patch_size, {"grid_thw": torch.tensor([[1, 8, 12], [1, 4, 4]])}
        for patch in ([3 * size * size], [6 * size * size], [3, size, size]):
            yield {next(iter(accepted)): torch.randn(8 * 12 + 4 * 4, *patch, generator=random)} | grids
    for name, shape in shapes:
        if name in accepted:
            yield (other := {name: torch.randn(shape, generator=random)}) | decoder
            if "input_ids" in accepted:
                yield other | tokens | decoder


def tensors_in(value, name=""):
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, f"{name}.{key}")


def cases(inputs):
    """By name, what to run on a model. Rows of padding are left out, since they may see no key."""
    real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 4]])

    def padded(model):
        found = tensors_in(model(**inputs, attention_mask=real.long()))
        return {name: each[real] if each.shape[:2] == real.shape else each for name, each in found}

    def decoding(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return model.generate(**inputs, attention_mask=real.flip(1).long(), max_new_tokens=3, **options).logits

    yield "plain", lambda model: model(**inputs)
    yield "weights", lambda model: model(**inputs, output_attentions=True)
    if "input_ids" in inputs:
        yield "padded", padded
        yield "decoding", decoding


def outputs(case, model):
    torch.manual_seed(2)
    return dict(tensors_in(case(model)))


def eager_reference(kind):
    """The options, the model and the input of the first tiny form that runs."""
    defaults, failures = transformers.CONFIG_MAPPING[kind](**NEEDED.get(kind, {})).to_dict(), []
    for form in FORMS:
        try:
            with torch.device("meta"):
                model = build(kind, options := shrunk(defaults, *form), "eager")
            if sum(each.numel() for each in model.parameters()) > MOST_PARAMETERS:
                continue
            model = build(kind, options, "eager")
        except Exception as error:
            failures.append(repr(error))
            continue
        for inputs in candidate_inputs(model):
            try:
                if all(each.isfinite().all() for each in outputs(next(cases(inputs))[1], model).values()):
                    return options, model, inputs
            except Exception as error:
                failures.append(repr(error))
    raise ValueError(failures[0] if failures else "it is too large, or no input fits")


def difference(found, expected):
    for name, theirs in expected.items():
        if name not in found or found[name].shape != theirs.shape:
            return f"{name} is missing or has another shape"
        finite = theirs.isfinite()
        error = (found[name][finite].double() - theirs[finite].double()).norm() / (
            theirs[finite].double().norm() + 1e-9
        )
        if not error < TOLERANCE:
            return f"{name} is off by {error:.1e}"
    return None


def has_attention(model):
    return any(re.search("Attention|Attn", type(each).__name__) for each in model.modules())


@torch.no_grad()
def verdict(kind):
    """With a detail."""
    try:
        options, eager, inputs = eager_reference(kind)
    except Exception as error:
        return "not built", str(error).replace("\n", " ")
    with warnings.catch_warnings(record=True) as said, attn.count_backends() as counts:
        warnings.simplefilter("always")
        name = "loading"
        try:
            model = build(kind, options, "attn")
            declined = any("not attn" in str(each.message) for each in said)
            for name, case in cases(inputs):
                expected = {}
                with contextlib.suppress(Exception):  # then it is not a case that this model has
                    expected = outputs(case, eager)
                if name != "weights":  # some eager models return them unasked
                    expected = {key: each for key, each in expected.items() if "attentions" not in key}
                if expected and (fault := difference(outputs(case, model), expected)):
                    return "wrong", f"{name}: {fault}"
        except Exception as error:
            return "crashes", f"{name}: {error!r}"
    if counts:
        dense = any("in full" in str(each.message) for each in said)
        return "runs on attn", "but for a part, which says so" if declined else "with a dense mask" if dense else ""
    return "says so at load" if declined else "silent" if has_attention(eager) else "has no attention", ""


class TooSlow(BaseException):
    """Not an Exception, which would count as the model's own."""


def _give_up(*_):
    raise TooSlow


def main(kinds):
    attn.integrations.transformers.register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, _give_up)
    counts = collections.Counter()
    for kind in kinds or sorted({*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}):
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            found, detail = verdict(kind)
        except TooSlow:
            found, detail = "not built", f"takes over {MOST_SECONDS} s"
        signal.setitimer(signal.ITIMER_PROF, 0)
        counts[found] += 1
        print(f"{kind:36} {found:17} {detail[:160]}", flush=True)
        gc.collect(1)
    print(f"\ntransformers {transformers.__version__}:", dict.fromkeys(FAILURES, 0) | counts)
    return any(counts[each] for each in FAILURES)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
