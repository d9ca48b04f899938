"""A vLLM platform for the official CUDA wheel on a machine with no GPU."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

# vLLM loads this module while it is still importing its config.
if TYPE_CHECKING:
    from vllm.config import VllmConfig


class PlainCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The worker uses plain torch only."""

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "plain_cpu_worker.Worker"
        config.scheduler_config.async_scheduling = False
        config.cache_config.enable_extensible_kv_cache = False

    @classmethod
    def update_block_size_for_backend(cls, config: "VllmConfig") -> None:
        """Keeps the general default, which is 64 tokens in 0.35.0."""
