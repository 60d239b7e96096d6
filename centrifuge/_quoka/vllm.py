"""The QUOKA back ends: one of vLLM's own, from whose batches the long prefills are taken out."""

import inspect
import itertools
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn, triton_attn

from centrifuge._quoka.options import Rule, make_rule
from centrifuge._quoka.paged import quoka_paged_attention
from centrifuge._quoka.planning import keeps_all, tuned

_WAY_OUT = "Choose another --attention-backend."
_LARGEST_HEAD = 256

logger = init_logger("vllm.centrifuge")


def _settings(config: Any) -> tuple[dict[str, Any], Rule]:
    """The op's options, from --additional-config '{"quoka": {...}}', and the rule that they make."""
    given = config.additional_config.get("quoka", {}) if isinstance(config.additional_config, dict) else {}
    known = [*inspect.signature(make_rule).parameters, "backend"]
    if not isinstance(given, dict) or given.keys() - known:
        raise ValueError(f"additional_config['quoka'] takes a dict of {', '.join(known)}; got {given!r}")
    return {"backend": "auto"} | given, make_rule(**{name: x for name, x in given.items() if name != "backend"})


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
        options, rule = _settings(vllm_config)
        self.rule = tuned(rule, options["backend"], device)
        layers = vllm_config.compilation_config.static_forward_context
        selecting = {name for name, layer in layers.items() if getattr(getattr(layer, "impl", 0), "selects", False)}
        self.selects = not selecting.isdisjoint(layer_names)
        if not selecting:
            logger.warning_once("QUOKA found no full-attention layer and saves nothing: sliding windows stay exact.")

    @classmethod
    def get_cudagraph_support(cls, *_: Any) -> AttentionCGSupport:
        """A graph of a mixed batch would replay one split for all."""
        return AttentionCGSupport.UNIFORM_BATCH

    def _sparse_requests(self, batch: CommonAttentionMetadata) -> list[bool]:
        if not self.selects or batch.causal is not True:
            return []
        if keeps_all(self.rule, batch.max_query_len, batch.max_seq_len, 0, padded=True):
            return []
        count = batch.num_reqs
        if batch.seq_lens_cpu_upper_bound is None:  # it is exact for prefills, and saves this wait for the device
            batch.seq_lens_cpu_upper_bound = batch.seq_lens.cpu()
        new, keys = batch.query_start_loc_cpu[: count + 1].diff(), batch.seq_lens_cpu_upper_bound[:count]
        if batch.is_prefilling is not None:  # speculated tokens stay exact
            new = new * batch.is_prefilling[:count].cpu()
        return [not keeps_all(self.rule, *pair, 0) for pair in zip(new.tolist(), keys.tolist(), strict=True)]

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        batch, stock = common_attn_metadata, super().build  # type: ignore[misc]
        metadata, choices = stock(common_prefix_len, batch, fast_build), self._sparse_requests(batch)
        if any(choices):
            logger.info_once("Centrifuge is prefilling long prompts sparsely.")
            metadata.quoka_runs, last = [], 0
            for sparse, alike in itertools.groupby(choices):
                first, last = last, last + len(list(alike))
                run, start = _requests(batch, first, last), int(batch.query_start_loc_cpu[first])
                if run.num_actual_tokens:  # padding has none
                    # A fast build keeps out of FlashAttention's one buffer for a schedule.
                    own = run if sparse else stock(0, run, fast_build=True)
                    metadata.quoka_runs.append(_Run(slice(start, start + run.num_actual_tokens), sparse, own))
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)  # type: ignore[misc]
        vars(metadata).pop("quoka_runs", None)
        return metadata


class _Impl:
    supports_dcp = supports_pcp = can_return_lse_for_decode = False
    num_kv_heads: int
    head_size: int
    scale: float
    logits_soft_cap: float
    sliding_window: tuple[int, int]
    attn_type: str
    alibi_slopes: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self.options, _ = _settings(config)
        whole = self.sliding_window[0] < 0 or self.sliding_window[0] + 1 >= config.model_config.max_model_len
        self.selects = whole and self.attn_type == AttentionType.DECODER
        if self.selects and self.alibi_slopes is not None:
            raise NotImplementedError(f"QUOKA's kernels have no ALiBi. {_WAY_OUT}")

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
        if runs is None or not self.selects:
            return stock(layer, query, key, value, kv_cache, attn_metadata, output, *scales, **named_scales)
        if kv_cache.dim() != 4 or kv_cache.shape[1::2] != (self.num_kv_heads, 2 * self.head_size):
            raise NotImplementedError(f"QUOKA does not know this vLLM's cache of {list(kv_cache.shape)}. {_WAY_OUT}")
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
                **self.options,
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
