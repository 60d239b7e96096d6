"""The QUOKA back ends: one of vLLM's own, from whose batches the long prefills and steps are taken out."""

import itertools
import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn, triton_attn

from centrifuge._quoka.heads import queries_of
from centrifuge._quoka.options import INDEXED, Rule
from centrifuge._quoka.paged import quoka_paged_attention
from centrifuge._quoka.planning import keeps_all, tuned
from centrifuge._quoka.reference import Softmax
from centrifuge._quoka.vllm import finding, step
from centrifuge._quoka.vllm.settings import settings
from centrifuge._runtime import backends

_WAY_OUT = "Choose another --attention-backend."
_LARGEST_HEAD = 256
_DENSE, _SPARSE, _STEP = range(3)  # what a request's new tokens get

logger = init_logger("vllm.centrifuge")


class _Run(NamedTuple):
    """Neighbours in a batch. `metadata` is the stock back end's where they are dense."""

    tokens: slice
    sparse: bool
    metadata: Any


def _requests(batch: CommonAttentionMetadata, first: int, last: int) -> CommonAttentionMetadata:
    starts, chosen = batch.query_start_loc_cpu[first : last + 1], slice(first, last)
    start, stop, lengths = int(starts[0]), int(starts[-1]), batch.seq_lens_cpu_upper_bound[chosen]
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc[first : last + 1] - start,
        query_start_loc_cpu=starts - start,
        seq_lens=batch.seq_lens[chosen],
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=last - first,
        num_actual_tokens=stop - start,
        max_query_len=int(starts.diff().max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=batch.block_table_tensor[chosen],
        slot_mapping=batch.slot_mapping[start:stop],
    )


class _Builder:
    """Adds `quoka_runs` to the stock metadata of a batch in which some request would leave keys out."""

    supports_update_block_table = False  # the runs hold slices of the table

    def __init__(self, spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(spec, layer_names, vllm_config, device)  # type: ignore[call-arg]
        own = settings(vllm_config)
        layers = vllm_config.compilation_config.static_forward_context
        selecting = {name for name, layer in layers.items() if getattr(getattr(layer, "impl", 0), "selects", False)}
        self.impl: Any = next((layers[name].impl for name in layer_names if name in selecting), None)
        self.selects, self.quoka_device = self.impl is not None, device
        self.decode_budget, self.page = own.decode_budget if self.selects else None, spec.block_size
        if self.decode_budget:
            step.check_room(spec)
        if not selecting:
            logger.warning_once(
                "QUOKA found no full-attention layer and saves nothing: sliding windows stay exact. Leave out "
                "--attention-backend."
            )

    @property
    def rule(self) -> Rule:
        """The layers' rule, which changes if their heads cannot be found."""
        return tuned(self.impl.settings.rule, self.impl.settings.backend, self.quoka_device)

    @classmethod
    def get_cudagraph_support(cls, *_: Any) -> AttentionCGSupport:
        """A graph of a mixed batch would replay one split for all."""
        return AttentionCGSupport.UNIFORM_BATCH

    def _sparse_requests(self, batch: CommonAttentionMetadata) -> list[bool]:
        if not self.selects or batch.causal is not True:
            return []
        if keeps_all(rule := self.rule, batch.max_query_len, batch.max_seq_len, 0, padded=True):
            return []
        count = batch.num_reqs
        if batch.seq_lens_cpu_upper_bound is None:  # it is exact for prefills, and saves this wait for the device
            batch.seq_lens_cpu_upper_bound = batch.seq_lens.cpu()
        new, keys = batch.query_start_loc_cpu[: count + 1].diff(), batch.seq_lens_cpu_upper_bound[:count]
        if batch.is_prefilling is not None:  # speculated tokens stay exact
            prefilling = batch.is_prefilling[:count].cpu()  # which has no entries for a graph's padding
            new = new * torch.cat((prefilling, prefilling.new_zeros(count - len(prefilling))))
        return [not keeps_all(rule, *pair, 0) for pair in zip(new.tolist(), keys.tolist(), strict=True)]

    def _step(self, batch: CommonAttentionMetadata, budget: int) -> step.Step:
        count = batch.num_reqs
        layout = batch.query_start_loc[: count + 1], batch.seq_lens[:count], batch.block_table_tensor[:count]
        return step.Step(budget, self.page, *layout, batch.max_seq_len)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        batch, stock = common_attn_metadata, super().build  # type: ignore[misc]
        metadata, choices = stock(common_prefix_len, batch, fast_build), self._sparse_requests(batch)
        kinds = [_SPARSE if sparse else _DENSE for sparse in choices] or [_DENSE] * batch.num_reqs
        if any(choices):
            logger.info_once("Centrifuge is prefilling long prompts sparsely.")
        if self.decode_budget:
            metadata.quoka_step = self._step(batch, self.decode_budget)
            if batch.max_seq_len > self.decode_budget:
                logger.info_once("Centrifuge is decoding sparsely.")
                new = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff().tolist()
                kinds = [_STEP if count == 1 else kind for count, kind in zip(new, kinds, strict=True)]
        metadata.quoka_decodes = _STEP in kinds
        if set(kinds) - {_DENSE}:
            metadata.quoka_runs, last = [], 0
            for kind, alike in itertools.groupby(kinds):
                first, last = last, last + len(list(alike))
                if kind == _STEP:  # one launch serves them all
                    continue
                if batch.seq_lens_cpu_upper_bound is None:
                    batch.seq_lens_cpu_upper_bound = batch.seq_lens.cpu()
                sparse, run, start = (
                    kind == _SPARSE,
                    _requests(batch, first, last),
                    int(batch.query_start_loc_cpu[first]),
                )
                if run.num_actual_tokens:  # padding has none
                    # A fast build keeps out of FlashAttention's one buffer for a schedule.
                    own = run if sparse else stock(0, run, fast_build=True)
                    metadata.quoka_runs.append(_Run(slice(start, start + run.num_actual_tokens), sparse, own))
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)  # type: ignore[misc]
        vars(metadata).pop("quoka_runs", None)
        metadata.quoka_decodes = bool(self.decode_budget) and common_attn_metadata.max_query_len == 1
        if metadata.quoka_decodes:  # a graph serves all lengths, and the kernels are exact within the budget
            metadata.quoka_runs = []
            metadata.quoka_step.longest = metadata.quoka_step.table.shape[1] * self.page
        return metadata


class _Impl:
    supports_dcp = supports_pcp = can_return_lse_for_decode = False
    decodes = False  # of the model built last: vLLM sizes its blocks next, and gives the back end no config for that
    search: finding.Search | None = None  # while the heads are being found
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    logits_soft_cap: float
    sliding_window: tuple[int, int]
    attn_type: str
    alibi_slopes: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config = config = get_current_vllm_config()
        self.settings = settings(config)
        _Impl.decodes = self.settings.decode_budget is not None
        whole = self.sliding_window[0] < 0 or self.sliding_window[0] + 1 >= config.model_config.max_model_len
        self.selects = whole and self.attn_type == AttentionType.DECODER
        if self.selects and self.alibi_slopes is not None:
            raise NotImplementedError(f"QUOKA's kernels have no ALiBi. {_WAY_OUT}")
        if self.settings.heads is None and self.attn_type == AttentionType.DECODER:
            finding.enlist(self)

    def _queries(self, layer: Any) -> Any:
        if not (chosen := self.settings.heads):
            return self.settings.rule.queries
        first = get_tensor_model_parallel_rank() * self.num_heads
        own = range(first, first + self.num_heads)
        return queries_of(chosen, self.settings.rule, extract_layer_index(layer.layer_name), own)

    def _rehearse(self, query: Tensor) -> None:
        """Allocates the selection's scratch in the run by which vLLM sizes its cache, which so leaves room for the
        selection's memory.
        """
        backend = backends.native_to(query.device) if self.settings.backend == "auto" else self.settings.backend
        if backend == "triton" and backends.declines("triton", query.device, query.dtype, self.head_size) is None:
            from centrifuge.kernels.quoka._launch import WAVE_BYTES

            query.new_empty(WAVE_BYTES, dtype=torch.uint8)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *scales: Any,
        **named_scales: Any,
    ) -> Tensor:
        stock, runs = super().forward, getattr(attn_metadata, "quoka_runs", None)  # type: ignore[misc]
        now = getattr(attn_metadata, "quoka_step", None)
        if self.search is not None:
            finding.attend(self, layer, query, key, value, output)
            return output
        if self.settings.heads is None and self.selects:
            finding.give_up(self, "its model is called in an unusual way")
        if attn_metadata is None and self.selects:
            self._rehearse(query)
        if (runs is None and now is None) or not self.selects:
            return stock(layer, query, key, value, kv_cache, attn_metadata, output, *scales, **named_scales)
        if kv_cache.dim() != 4 or kv_cache.shape[1::2] != (self.num_kv_heads, 2 * self.head_size):
            raise NotImplementedError(f"QUOKA does not know this vLLM's cache of {list(kv_cache.shape)}. {_WAY_OUT}")
        if now is not None:
            softmax = Softmax(self.scale, self.logits_soft_cap or None)
            backend = now.backend(self.settings.backend, query, kv_cache, softmax)
            if backend != "reference":
                now.index(kv_cache, backend)
                if attn_metadata.quoka_decodes:
                    now.attend(query, kv_cache, output, softmax, backend)
            elif attn_metadata.quoka_decodes:
                runs = None  # they leave out the requests that decode
        if runs is None:
            return stock(layer, query, key, value, kv_cache, attn_metadata, output, *scales, **named_scales)
        k_cache, v_cache = kv_cache.transpose(1, 2).split(self.head_size, -1)
        for tokens, sparse, run in runs:
            if not sparse:  # a decoder's keys and values are read from the cache
                stock(layer, query[tokens], None, None, kv_cache, run, output[tokens])
                continue
            quoka_paged_attention(
                query[tokens],
                k_cache,
                v_cache,
                run.block_table_tensor,
                run.query_start_loc,
                run.seq_lens,
                scale=self.scale,
                softcap=self.logits_soft_cap or None,
                max_seq_len=run.max_seq_len,
                out=output[tokens],
                **self.settings.options(self._queries(layer)),
            )
        return output


_never = staticmethod(lambda: False)


class _Backend:
    """vLLM refuses, by name, whatever a back end does not claim."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16"]
    supports_sink = supports_mm_prefix = supports_rswa = supports_alibi_sqrt = _never
    supports_batch_invariance = supports_per_head_quant_scales = _never
    supports_device_cpu_query_lens_mismatch = _never

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        spec = super().customize_spec(spec)  # type: ignore[misc]
        return step.with_index(spec) if _Impl.decodes else spec

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        size = super().get_preferred_block_size(default_block_size)  # type: ignore[misc]
        return math.lcm(size, INDEXED) if _Impl.decodes else size

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD and super().supports_head_size(head_size)  # type: ignore[misc]

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int]) -> bool:
        return capability[0] >= 8


class QuokaBuilder(_Builder, flash_attn.FlashAttentionMetadataBuilder):
    pass


class QuokaImpl(_Impl, flash_attn.FlashAttentionImpl):
    pass


class QuokaBackend(_Backend, flash_attn.FlashAttentionBackend):
    get_name = staticmethod(lambda: "QUOKA")
    get_impl_cls = staticmethod(lambda: QuokaImpl)
    get_builder_cls = staticmethod(lambda: QuokaBuilder)


class QuokaTritonBuilder(_Builder, triton_attn.TritonAttentionMetadataBuilder):
    pass


class QuokaTritonImpl(_Impl, triton_attn.TritonAttentionImpl):
    pass


class QuokaTritonBackend(_Backend, triton_attn.TritonAttentionBackend):
    get_name = staticmethod(lambda: "QUOKA_TRITON")
    get_impl_cls = staticmethod(lambda: QuokaTritonImpl)
    get_builder_cls = staticmethod(lambda: QuokaTritonBuilder)
