"""A vLLM worker with no model, whose steps take the time that a GPU's would.

vLLM's server, tokenizer, scheduler, prefix cache and metrics all run as usual.
`--additional-config` gives the fields of `Speed`. A prompt that ends in `[[tokens=N]]` gets a reply
of N tokens, as it does from the emulator.
"""

import re
import time
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

import plain_cpu_worker

MARKER = re.compile(r"\[\[tokens=(\d+)\]\]")
# From the end of a prompt: enough for the marker and the end of the chat template.
MARKER_SEARCH_TOKENS = 32
UNMARKED_REPLY_TOKENS = 16
# Attention makes a prefill token this deep cost twice the first.
DOUBLING_DEPTH_TOKENS = 32_000
# On a GPU, vLLM plans a step while the last one runs. This much of its own time is hidden so.
OVERLAP_SECONDS = 0.02


@dataclass
class Speed:
    """The terms of the emulator's formula for a step."""

    base_ms: float
    per_sequence_ms: float
    per_1k_context_ms: float
    prefill_tokens_per_s: float

    def sequence_ms(self, computed: int, tokens: int) -> float:
        if tokens == 1:
            return self.per_sequence_ms + self.per_1k_context_ms * computed / 1000
        mean_depth = computed + tokens / 2
        return 1000 * tokens * (1 + mean_depth / DOUBLING_DEPTH_TOKENS) / self.prefill_tokens_per_s


class Worker(plain_cpu_worker.Worker):
    def load_model(self, **_: object) -> None:
        self.speed = Speed(**self.vllm_config.additional_config)
        self.tokenizer = Tokenizer.from_file(f"{self.model_config.model}/tokenizer.json")
        (self.filler,) = self.tokenizer.encode(" and").ids
        self.final_lengths: dict[str, int] = {}
        self.step_end = 0.0

    def get_kv_cache_layer_configs(self) -> dict[str, object]:
        """A key and a value of one float each, so vLLM counts 8 bytes a token."""
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.float32,
        )
        return {"model.layers.0.attn": FullAttentionManager.layer_config(spec)}

    def initialize_from_config(self, kv: KVCacheConfig) -> None:
        """Nothing is stored in the blocks."""

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        self.update_requests(step)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])
        self.scheduled = step.num_scheduled_tokens
        step_ms = self.speed.base_ms + sum(
            self.speed.sequence_ms(self.requests[request_id].computed, tokens)
            for request_id, tokens in self.scheduled.items()
        )
        now = time.monotonic()
        self.step_end = max(self.step_end, now - OVERLAP_SECONDS) + step_ms / 1000
        time.sleep(max(self.step_end - now, 0))
        return None

    def update_requests(self, step: SchedulerOutput) -> None:
        super().update_requests(step)
        for request_id in step.finished_req_ids:
            self.final_lengths.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            ending = self.tokenizer.decode(new.prompt_token_ids[-MARKER_SEARCH_TOKENS:])
            marker = MARKER.search(ending)
            reply_tokens = int(marker[1]) if marker else UNMARKED_REPLY_TOKENS
            self.final_lengths[new.req_id] = len(new.prompt_token_ids) + reply_tokens

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        sampled = [self.next_token(*scheduled) for scheduled in self.scheduled.items()]
        return ModelRunnerOutput(req_ids=list(self.scheduled), sampled_token_ids=sampled)

    def next_token(self, request_id: str, tokens: int) -> list[int]:
        """Empty in the middle of a prefill."""
        request = self.requests[request_id]
        if request.computed + tokens < len(request.token_ids):
            return []
        is_last = len(request.token_ids) + 1 >= self.final_lengths[request_id]
        token = self.model_config.hf_config.eos_token_id if is_last else self.filler
        request.token_ids.append(token)
        return [token]
