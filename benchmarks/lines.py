"""Every line, by group. A new kind of line is a subclass of `records.Line`, listed here."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch

from benchmarks import fp8, host, switch, trained
from benchmarks.accuracy import ErrorLine
from benchmarks.building import MaskBuildingLine
from benchmarks.caches import Batch
from benchmarks.decode import DecodeLine
from benchmarks.first_call import FirstCallLine
from benchmarks.generation import GenerationLine
from benchmarks.images import ImagesLine
from benchmarks.memory import MemoryLine
from benchmarks.overheads import AliasLine, PenaltyLine, TangentLine
from benchmarks.records import AUTO, Line
from benchmarks.ring import RingLine
from benchmarks.soak import SoakLine
from benchmarks.speed import RateLine
from benchmarks.topk import TopKLine
from benchmarks.training import BATCHES, TrainingLine
from benchmarks.workload import RULES, Workload

K = 1024
FLASH = ("fa3", "fa3-fwd", "fa4")
DENSE = ("cudnn", *FLASH)  # not Flex, which is slower on these and takes long to compile
OLDER = ("fa2", "efficient", "cudnn")
ON_CPU = {"dtype": torch.float32, "device": "cpu"}
INT8_FP8 = ("int8", "fp8_e4m3")
APART_FROM_ALL = ("older",)  # on Hopper its lines would repeat the grid's


def sized(head_dim: int, length: int = 4 * K, causal: bool = False, **features: object) -> Workload:
    """16k tokens of 2,048 features."""
    return Workload(16 * K // length, length, 2048 // head_dim, head_dim, causal, **features)


def named(workload: Workload, with_length: bool = False) -> str:
    return f"d{workload.head_dim}{f'-{workload.length // K}k' * with_length}{'-causal' * workload.causal}"


def rates(prefix: str, peers: Sequence[str], workloads: dict[str, Workload], **options: object) -> list[Line]:
    return [RateLine(prefix + name, workload, peers, **options) for name, workload in workloads.items()]


def paged(sequences: int, queries: int, keys: int, page_size: int = 16, **sizes: object) -> Batch:
    return Batch((keys,) * sequences, (queries,) * sequences, page_size=page_size, **sizes)


def latent(sequences: int, queries: int, keys: int, heads: int) -> Batch:
    return paged(sequences, queries, keys, 64, heads=heads, kv_heads=1, head_dim=576, latent=512)


GRID = [sized(dim, length * K, causal) for dim in (64, 128, 256) for causal in (False, True) for length in (1, 4, 16)]
REAL = {
    **{f"layer{n}-d{dim}": Workload(4, 4 * K, 18, dim, True, layer=n) for n in trained.LAYERS for dim in (64, 128)},
    **{f"sharp{x}-d{dim}": Workload(4, 4 * K, 16, dim, sharpness=x) for x, dim in ((6, 64), (6, 128), (20, 128))},
}
ERRORS = {
    "normal": Workload(1, 4 * K, 4, causal=True),
    "sharp9": Workload(1, 4 * K, 4, causal=True, sharpness=9),
    "sharp9-fp16": Workload(1, 4 * K, 4, causal=True, sharpness=9, dtype=torch.float16),
    **{f"layer{n}": Workload(1, 4 * K, 9, 64, True, layer=n) for n in (3, 25)},
}
SHORT_SEQUENCES = tuple(20 + 37 * n % 170 for n in range(512))
SHAPES = {
    "sd-cross": Workload(16, 77, 10, 64, queries=4 * K),
    "wan-cross": Workload(1, 512, 12, queries=32760),
    "perceiver": Workload(8, 32 * K, 8, 64, queries=64),
    "n64": Workload(K, 64, 12, 64),
    "n16": Workload(8 * K, 16, 8, 64),
    "d32": Workload(16, 2 * K, 8, 32),
    "d72": Workload(32, K, 16, 72),
    "d80": Workload(8, 4 * K, 16, 80),
    "d192-v128": Workload(2, 4 * K, 32, 192, True, value_dim=128),
    "mqa": Workload(2, 8 * K, causal=True, kv_heads=1),
    "four-heads": Workload(1, 8 * K, 4, causal=True, kv_heads=1),
    "packed-short": Workload(1, sum(SHORT_SEQUENCES), causal=True, packed=SHORT_SEQUENCES),
    "packed-windows": Workload(1, 32 * K, 32, 64, packed=(64,) * 512),
}
DOCUMENTS = (5000, 37, 2900, 811, 129, 3500, 64, 1200, 450, 2293)
FEATURES = [
    RateLine("packed", Workload(1, sum(DOCUMENTS), causal=True, packed=DOCUMENTS), (*FLASH, "flex", "xformers")),
    RateLine("bias", sized(128, scores="bias"), ("cudnn", "efficient", "flex")),
    RateLine("dropout", sized(128, causal=True, dropout=0.1), ("cudnn", "fa2", "xformers")),
    RateLine("d40", Workload(8, 4 * K, 8, 40), DENSE),
    RateLine("length-197", Workload(256, 197, 12, 64), DENSE),
    RateLine("d512", sized(512), ("efficient", "xformers")),
    RateLine("float32", Workload(2, 4 * K, 16, 64, dtype=torch.float32), ("efficient", "xformers")),
]
DETERMINISTIC = [
    sized(dim, 4 * K, causal, deterministic=True) for dim, causal in ((64, True), (128, True), (128, False))
]
BANDS = {
    "gpt-oss": Workload(2, 8 * K, 64, 64, True, window=128, kv_heads=8),
    "gemma": Workload(2, 8 * K, 16, 256, True, window=K, kv_heads=8),
}
SPARSE = {rule: Workload(2, 8 * K, pattern=rule) for rule in RULES}
TENSORS = {
    "bert-bool": Workload(64, 512, 12, 64, pattern="bool padding"),
    "bert-float": Workload(64, 512, 12, 64, pattern="float padding"),
    "flux-bool": Workload(2, 4608, 24, pattern="bool padding"),
    "llama-square": sized(128, pattern="causal padding"),
}
SCORES = {
    **{f"softcap-d{dim}": sized(dim, causal=True, scores="softcap") for dim in (128, 256)},
    "alibi": sized(128, causal=True, scores="alibi"),
}
LEARNED_BIASES = {
    "t5": Workload(16, K, 12, 64, scores="learned bias"),
    "evoformer": Workload(384, 384, 4, 32, scores="learned bias"),
    "swin": Workload(2 * K, 64, 6, 32, scores="learned bias"),
}

DECODES = {f"{n}x{keys}k": Batch((keys * K,) * n) for n, keys in ((1, 2), (1, 32), (1, 128), (16, 8), (128, 2))}
DECODES["skewed"] = Batch((32 * K, *(200 + 61 * n for n in range(31))))
FP8_CACHE = {"formats": ("fp8_e4m3", "fp8_e4m3")}
SERVING = {
    "short": paged(256, 1, 256),
    "d96": paged(32, 1, 4 * K, kv_heads=32, head_dim=96),
    "mqa32": paged(64, 1, 8 * K, kv_heads=1),
    "page1": paged(16, 1, 8 * K, page_size=1),
    "draft4": paged(32, 4, 8 * K, heads=64),
    "draft4-fp8": paged(32, 4, 8 * K, heads=64, **FP8_CACHE),
    "draft16": paged(16, 16, 8 * K),
    "chunk128": paged(1, 128, 32 * K),
    "chunk2k": paged(1, 2 * K, 32 * K),
    "chunk2k-page1": paged(1, 2 * K, 32 * K, page_size=1),
    "chunk2k-fp8": paged(1, 2 * K, 32 * K, **FP8_CACHE),
    "prefix": paged(64, 1, 16 * K + 256, prefix=16 * K),
}
MLA = {"h16": latent(64, 1, 8 * K, 16), "h128": latent(128, 1, 4 * K, 128), "h128-q2": latent(128, 2, 4 * K, 128)}


def decoding() -> Iterator[Line]:
    for name, batch in DECODES.items():
        yield DecodeLine(f"decode-{name}", batch, ("cudnn", "fa3", "fa3-fwd", "xformers"))
    usual = DECODES["16x8k"]
    yield DecodeLine("pages-of-16", usual._replace(page_size=16), (), "paged", ("contiguous", [usual]))
    yield DecodeLine("invariant", usual._replace(invariant=True), (), "batch-invariant", ("default", [usual]))
    yield DecodeLine("sinks-d64", Batch((8 * K,) * 64, None, 64, 8, 64, sinks=True), (), "beside a copy", copy=True)
    decodes = Batch(tuple(K + 97 * n for n in range(64)), page_size=16)
    prefills = Batch((4 * K, K), (K, K), page_size=16)
    both = Batch(decodes.lengths + prefills.lengths, decodes.query_counts + prefills.query_counts, page_size=16)
    yield DecodeLine("mixed", both, (), "prefill and decode", ("apart", [decodes, prefills]))


def quantized() -> Iterator[Line]:
    int4 = {"formats": ("int4", "int4")}
    codings = {"int8-fp8": {"formats": INT8_FP8}, "fp8": FP8_CACHE, "int4-g1": {**int4, "groups": 1}}
    codings["int4-g4"] = {**int4, "groups": 4, "head_major": True}
    for label, coding in codings.items():
        for name in ("16x8k", "1x128k"):
            yield DecodeLine(
                f"{label}-{name}", DECODES[name]._replace(**coding), (), "quantized", ("bf16", [DECODES[name]])
            )


def older() -> Iterator[Line]:
    workloads = {named(each): each for each in GRID if each.length == 4 * K}
    for dim, length in ((40, 4 * K), (80, K), (96, 3000)):
        workloads[f"d{dim}-fp16"] = Workload(8, length, 8, dim, dtype=torch.float16)
    yield from rates("older-", OLDER, workloads)
    yield RateLine("older-float32", Workload(2, 4 * K, 16, 64, dtype=torch.float32), ["efficient"])
    for name in ("16x8k", "1x32k"):
        plain, coded = DECODES[name], DECODES[name]._replace(formats=INT8_FP8)
        yield DecodeLine(f"older-decode-{name}", plain, OLDER, "decoding")
        yield DecodeLine(f"older-int8-fp8-{name}", coded, OLDER, "quantized decoding", ("16 bits", [plain]))


GROUPS: dict[str, Sequence[Line]] = {
    "grid": rates("", (*DENSE, "fa2", "xformers"), {named(each, with_length=True): each for each in GRID}),
    "real": rates("real-", DENSE, REAL, passes=["forward"]),
    "error": [ErrorLine(f"error-{name}", workload, DENSE) for name, workload in ERRORS.items()],
    "shape": rates("shape-", DENSE, SHAPES),
    "deterministic": rates("deterministic-", ("fa2", *FLASH), {named(each): each for each in DETERMINISTIC}),
    "decode": list(decoding()),
    "serve": [DecodeLine(f"serve-{name}", batch, ("fa3", "fa3-fwd")) for name, batch in SERVING.items()],
    "mla": [DecodeLine(f"mla-{name}", batch, ("flashmla", "fa3")) for name, batch in MLA.items()],
    "topk": [TopKLine("topk-v3.2", 4 * K, 32 * K, 2 * K, 128, 576), TopKLine("topk-v4", 4 * K, 8 * K, 640, 64, 512)],
    "quantized": list(quantized()),
    "fp8": fp8.LINES,
    "host": [*host.LINES, SoakLine("host-soak")],
    "tensor": rates("tensor-", ("cudnn", "efficient"), TENSORS),
    "features": FEATURES,
    "sparse": rates("sparse-", ("flex", "fa4"), SPARSE),
    "band": rates("band-", ("flex", "fa3", "fa4"), BANDS),
    "score": rates("score-", ("flex", "fa3-fwd", "fa4"), SCORES),
    "mod": rates("mod-", ["flex"], {name: sized(128, causal=True, scores=name) for name in ("table", "decay")}),
    "dbias": rates("dbias-", ("efficient", "cudnn", "flex"), LEARNED_BIASES),
    "generate": [GenerationLine(1), GenerationLine(8)],
    "llama": [TrainingLine(batch, compiled) for compiled in (False, True) for batch in BATCHES],
    "switch": switch.LINES,
    "overhead": [
        AliasLine("alias-4k", sized(128, causal=True)),
        TangentLine("jvp-4k", sized(128)),
        PenaltyLine("penalty-4k", Workload(1, 4 * K, heads=2)),
        ImagesLine("gemma3-images-32k", 32 * K),
    ],
    "triton": [RateLine("triton-causal", sized(128, causal=True), DENSE, ["triton_tiled"])],
    "memory": [
        MemoryLine("memory-gpu", Workload(1, 16000, causal=True), ["cudnn"], [AUTO, "triton_tiled", "reference"])
    ],
    "ring": [RingLine("ring-128k", Workload(1, 128 * K, causal=True), ranks=8)],
    "start": [
        *(MaskBuildingLine(f"build-{rule}", SPARSE[rule], ["flex"]) for rule in ("documents", "natten")),
        FirstCallLine("first-call", Workload(1, K, causal=True)),
    ],
    "cpu": [
        RateLine("cpu-causal", Workload(1, 4 * K, 8, 64, causal=True, **ON_CPU), ["sdpa"], ["reference"]),
        MemoryLine("memory-cpu", Workload(1, 10 * K, 2, 64, causal=True, **ON_CPU), ["sdpa"], ["reference"]),
    ],
    "older": list(older()),
}


def select(patterns: Sequence[str]) -> list[tuple[str, Line]]:
    """The lines whose group or name matches a pattern, each once and with its group, in the order asked for."""
    chosen = {}
    for pattern in patterns:
        matches = {
            line.name: (group, line)
            for group, lines in GROUPS.items()
            for line in lines
            if pattern == group or fnmatchcase(line.name, pattern) or (pattern == "all" and group not in APART_FROM_ALL)
        }
        if not matches:
            raise ValueError(f"no line or group matches {pattern!r}; python -m benchmarks --list shows them")
        chosen |= matches
    return list(chosen.values())
