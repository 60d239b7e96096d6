"""Sparse decoding over vLLM's cache. A block's index lies in its padding, so it is shared and freed with the block."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from centrifuge._quoka.checks import DecodeVariant
from centrifuge._quoka.launching import index_keys, launch
from centrifuge._quoka.options import INDEXED, decode_rule
from centrifuge._quoka.planning import Plan, chunks_of, row_words
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime import backends


def index_bytes(spec: Any) -> int:
    return spec.num_kv_heads * spec.block_size * 4 * row_words(spec.head_size) // INDEXED


def with_index(spec: Any) -> Any:
    least = spec.unpadded_page_size_bytes + index_bytes(spec)
    return dataclasses.replace(spec, page_size_padded=max(spec.page_size_bytes, least))


def check_room(spec: Any) -> None:
    if spec.block_size % INDEXED:
        raise ValueError(f"decode_budget needs a --block-size that is a multiple of {INDEXED}; got {spec.block_size}")
    if spec.page_size_bytes < spec.unpadded_page_size_bytes + index_bytes(spec):
        raise NotImplementedError("This cache's blocks have no room for QUOKA's index. Leave out decode_budget.")


def _index_of(cache: Tensor) -> Tensor:
    """`cache` is [blocks, kv_heads, block_size, keys and values]."""
    (blocks, heads, size, both), words = cache.shape, cache.view(torch.int32)
    pages, row = size // INDEXED, row_words(both // 2)
    strides = words.stride(0), pages * row, row, 1
    return words.as_strided((blocks, heads, pages, row), strides, words.storage_offset() + words[0].numel())


@dataclass
class Step:
    """One batch, for the layers that share its table. All is computed in the first layer's call, from vLLM's
    buffers, so that a CUDA graph computes it again."""

    budget: int
    block_size: int
    starts: Tensor
    lengths: Tensor
    table: Tensor
    longest: int

    @functools.cached_property
    def _spans(self) -> Tensor:
        """The pages to index, from the start of a block, as vLLM may have copied that block without its padding."""
        new = self.starts.diff()
        first = (self.lengths - new).clamp(min=0) // self.block_size * (self.block_size // INDEXED)
        return torch.stack((first, self.lengths // INDEXED * (new > 0)), 1).int()

    @functools.cached_property
    def _plan(self) -> Plan:
        chunks = chunks_of(self.lengths * (self.starts.diff() == 1), self.starts[1:] - self.lengths, self.budget)
        table, most = self.table.int().contiguous(), min(self.longest, self.budget - 1)
        return Plan(decode_rule(self.budget), chunks, self.longest, most, table, self.block_size)

    def backend(self, wanted: str, q: Tensor, cache: Tensor, softmax: Softmax) -> str:
        """If it is "reference", which reads no paged index, vLLM's dense kernel must decode."""
        k, v = cache.chunk(2, -1)
        variant = DecodeVariant.like(q.transpose(0, 1)[None], k, v, self.budget, softmax, page=self.block_size)
        return backends.choose(wanted, q.device, variant)

    def index(self, cache: Tensor, backend: str) -> None:
        """The pages that this step completes."""
        index_keys(backend, cache.chunk(2, -1)[0], _index_of(cache), self._spans, self._plan)

    def attend(self, q: Tensor, cache: Tensor, out: Tensor, softmax: Softmax, backend: str) -> None:
        """Fills the rows of the requests that have one new token."""
        plan, (k, v) = dataclasses.replace(self._plan, index=_index_of(cache)), cache.chunk(2, -1)
        launch(backend, q.transpose(0, 1)[None], k, v, out.transpose(0, 1)[None], plan, softmax)
