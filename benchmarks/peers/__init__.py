"""Other implementations of attention. Each is imported on first use, and refuses what it cannot run."""

from collections.abc import Callable
from functools import partial

from benchmarks.caches import Caches, Decoder
from benchmarks.candidate import Builder
from benchmarks.peers import fa3, fa4, flash_mla, flex, sdpa, xformers

PEERS: dict[str, Builder] = {
    **{name: partial(sdpa.attention, name) for name in sdpa.KERNELS},
    "fa3": fa3.attention,
    "fa3-fwd": fa3.forward_only,
    "fa4": fa4.attention,
    "flex": flex.attention,
    "xformers": xformers.attention,
}

DECODERS: dict[str, Callable[[Caches], Decoder]] = {
    **{name: partial(sdpa.decoder, name) for name in sdpa.KERNELS},
    "fa3": fa3.decoder,
    "fa3-fwd": fa3.unpaged_decoder,
    "flashmla": flash_mla.decoder,
    "xformers": xformers.decoder,
}

# Any other column of a table is a baseline of our own.
TITLES = {
    "cudnn": "cuDNN",
    "efficient": "SDPA efficient",
    "fa2": "FA2",
    "fa3": "FA3",
    "fa3-fwd": "FA3",
    "fa4": "FA4",
    "flashmla": "FlashMLA",
    "flex": "Flex",
    "sdpa": "SDPA",
    "xformers": "xformers",
}
