"""FlashMLA. This build calls its Hopper kernels the legacy ones."""

from functools import partial

from torch import Tensor

from benchmarks import hardware
from benchmarks.attempts import Refused
from benchmarks.caches import Caches, Decoder
from benchmarks.installed import installed

PAGE_SIZE = 64


def decoder(caches: Caches) -> Decoder:
    hardware.require_nvidia(caches.device, hardware.HOPPER, hardware.HOPPER)
    if not caches.batch.latent or caches.batch.page_size != PAGE_SIZE:
        raise Refused(f"takes only MLA, on pages of {PAGE_SIZE}")
    interface = installed("flash_mla")
    plan, _ = interface.get_mla_metadata()  # the first call fills it in, as a server's first layer does
    arguments = caches.batched_query, caches.key, caches.block_tables, caches.lengths, caches.batch.latent, plan
    attend = partial(interface.flash_mla_with_kvcache, *arguments, causal=True, use_legacy=True)
    return Decoder(lambda: attend()[0])


def top_k(query: Tensor, cache: Tensor, indices: Tensor) -> Decoder:
    hardware.require_nvidia(query.device.type, hardware.HOPPER, hardware.HOPPER)
    arguments = query[0], cache[0], indices[0, :, None], query.shape[-1] ** -0.5
    attend = partial(installed("flash_mla").flash_mla_sparse_fwd, *arguments, use_legacy=True)
    return Decoder(lambda: attend()[0][None])
