"""Runs vLLM's CUDA wheel on a CPU, with none of its compiled operators, and chooses a backend as CUDA does."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def missing(*arguments):
    raise NotImplementedError("the CUDA wheel has no operators for a CPU")


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        # Activations look theirs up when they are built, even if they then run in plain PyTorch.
        for name in ("silu_and_mul", "gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul"):
            setattr(torch.ops._C, name, missing)

    @classmethod
    def check_and_update_config(cls, config):
        """Keeps what CpuPlatform takes from MLA for the sake of its own kernel."""
        scheduler, cache = config.scheduler_config, config.cache_config
        chosen = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = chosen

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        needs = attn_selector_config._asdict() | {"device_capability": DeviceCapability(8, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**needs):
            raise ValueError(f"{selected_backend.name} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()
