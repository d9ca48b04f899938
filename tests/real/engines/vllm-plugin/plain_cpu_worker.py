"""A vLLM worker that runs the steps of vLLM's own scheduler on plain_cpu_llama.

It samples greedily or by temperature. It has no prompt logprobs, penalties, top-k, top-p,
min_tokens, LoRA or pooling.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from plain_cpu_llama import Chunk, Llama

# The default of --max-logprobs. The server keeps as many as a request asks for.
TOP_LOGPROBS = 20


@dataclass
class Request:
    token_ids: list[int]
    blocks: list[int]
    computed: int
    temperature: float

    def next_chunk(self, tokens: int, block_size: int) -> Chunk:
        positions = torch.arange(self.computed + tokens)
        blocks = torch.tensor(self.blocks)[positions // block_size]
        new = self.token_ids[self.computed : self.computed + tokens]
        return Chunk(new, blocks * block_size + positions % block_size)

    def sample(self, logits: torch.Tensor) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        return int(torch.multinomial((logits / self.temperature).softmax(-1), 1))


class Worker(WorkerBase):
    def init_device(self) -> None:
        torch.set_num_threads(1)
        self.requests: dict[str, Request] = {}

    def load_model(self, **_: object) -> None:
        self.llama = Llama(Path(self.model_config.model), self.model_config.hf_config)

    def get_kv_cache_layer_configs(self) -> dict[str, object]:
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=self.llama.config.num_key_value_heads,
            head_size=self.llama.head_size,
            dtype=torch.float32,
        )
        return {
            f"model.layers.{layer}.attn": FullAttentionManager.layer_config(spec)
            for layer in range(self.llama.config.num_hidden_layers)
        }

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def determine_available_memory(self) -> int:
        return int(self.cache_config.kv_cache_memory_bytes)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def initialize_from_config(self, kv: KVCacheConfig) -> None:
        self.llama.allocate_kv(kv.num_blocks * self.cache_config.block_size)

    @torch.inference_mode()
    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """None tells vLLM to call sample_tokens next."""
        self.update_requests(step)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])
        self.scheduled = step.num_scheduled_tokens
        chunks = [
            self.requests[request_id].next_chunk(tokens, self.cache_config.block_size)
            for request_id, tokens in self.scheduled.items()
        ]
        self.logits = self.llama.forward(chunks)
        return None

    def update_requests(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self.requests.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = Request(
                token_ids=list(new.prefill_token_ids),
                blocks=list(new.block_ids[0]),
                computed=new.num_computed_tokens,
                temperature=new.sampling_params.temperature,
            )
        old = step.scheduled_cached_reqs
        for request_id, blocks, computed in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            self.requests[request_id].blocks += blocks[0] if blocks else []
            self.requests[request_id].computed = computed

    @torch.inference_mode()
    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        masks = {}
        if grammar:
            ids = grammar.structured_output_request_ids
            masks = dict(zip(ids, grammar.grammar_bitmask, strict=False))
        sampled: list[list[int]] = []
        for (request_id, tokens), logits in zip(self.scheduled.items(), self.logits, strict=True):
            request = self.requests[request_id]
            is_mid_prefill = request.computed + tokens < len(request.token_ids)
            if is_mid_prefill:
                sampled.append([])
                continue
            if request_id in masks:
                allowed = (torch.tensor(masks[request_id])[:, None] >> torch.arange(32)) & 1
                logits = logits.masked_fill(allowed.flatten()[: len(logits)] == 0, -torch.inf)
            request.token_ids.append(request.sample(logits))
            sampled.append(request.token_ids[-1:])
        return ModelRunnerOutput(
            req_ids=list(self.scheduled),
            sampled_token_ids=sampled,
            logprobs=self.logprobs([tokens[0] if tokens else 0 for tokens in sampled]),
        )

    def logprobs(self, chosen: list[int]) -> LogprobsLists:
        """Each request's chosen token, and then its likeliest ones."""
        every = torch.stack(list(self.logits)).log_softmax(-1)
        ids = torch.cat([torch.tensor(chosen)[:, None], every.topk(TOP_LOGPROBS).indices], -1)
        listed = every.gather(-1, ids)
        ranks = (every >= listed[:, :1]).sum(-1)
        return LogprobsLists(ids.numpy(), listed.numpy(), ranks.numpy())
