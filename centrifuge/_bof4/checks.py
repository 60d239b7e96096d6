"""The checks that BOF4's kernels must pass. Each has the columns and the block of the user's matrix, and fewer rows."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._bof4 import launching, on_cpu, on_cuda, reference, shards
from centrifuge._bof4.launching import INT8
from centrifuge._bof4.methods import method_of
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Packed
from centrifuge._runtime import native
from centrifuge._runtime.proofs.trial import Trial, relative_error, worst
from centrifuge._runtime.proofs.variant import Variant

_ROWS = 70  # some whole tiles, and a part of one
_OUTLIERS = 3  # in each row
_EXPERTS = 4
_TALL = 8192  # rows, from which Triton's product takes other warps


@dataclass(frozen=True)
class _OfAMatrix(Variant):
    columns: int
    block: int
    scaled: bool  # it has column scales

    @classmethod
    def of(cls, packed: Packed, columns: int, dtype: torch.dtype) -> Self:
        return cls(dtype, columns, 2 * packed.codes.shape[2], packed.column_scales is not None)

    def build(self, backend: str, device: torch.device) -> str:
        if backend == "cuda":
            return on_cuda.build(torch.cuda.get_device_capability(device)).name
        return native.library_name() if backend == INT8 else ""

    def tolerance(self, backend: str, device: torch.device) -> float:
        return 3e-2 if backend == INT8 else super().tolerance(backend, device)

    def _matrix(self, trial: Trial, groups: int = 1) -> Packed:
        """Random codes, scales and outliers."""
        rows = groups * _ROWS
        blocks = -(-self.columns // self.block)
        codes = trial.randint(16, rows, blocks * self.block, dtype=torch.uint8)
        codes[:, self.columns :] = reference.ZERO
        count = min(_OUTLIERS, self.columns)
        apart = self.columns // count
        places = trial.randint(apart, rows, count) + apart * torch.arange(count, device=trial.device)
        codes.scatter_(1, places, reference.ZERO)
        column_scales = 1 / (1 + trial.randn(groups, self.columns).abs())
        return Packed(
            reference.pack(codes.unflatten(1, (blocks, self.block))),
            reference.to_bits(trial.randn(rows, blocks) / 8, 1),
            trial.tensor(method_of(Recipe()).levels, torch.float32).view(torch.int32),
            count * torch.arange(rows + 1, dtype=torch.int32, device=trial.device),
            places.flatten().int(),
            reference.to_bits(trial.randn(rows * count), 8),
            reference.to_bits(column_scales, 1) if self.scaled else None,
        )


@dataclass(frozen=True)
class DequantizeVariant(_OfAMatrix):
    kernel = "BOF4 dequantizing"

    def _dequantized(self, backend: str, packed: Packed, dtype: torch.dtype) -> Tensor:
        return next(launching.slices(packed, self.columns, dtype, backend, whole=True))[1]

    def error(self, backend: str, trial: Trial) -> float:
        """On a CPU, a product may dequantize to another dtype, and apply the column scales itself."""
        packed = self._matrix(trial)
        calls = [(packed, self.dtype)]
        if backend == "cpu":
            calls.append((packed._replace(column_scales=None), on_cpu.gemm_dtype(self.dtype)))
        return worst(
            relative_error(trial.run(self._dequantized, backend, *call), self._dequantized("reference", *call))
            for call in calls
        )


@dataclass(frozen=True)
class ProductVariant(_OfAMatrix):
    kernel = "BOF4 product"

    biased: bool = False
    tall: bool = False

    @classmethod
    def of(cls, packed: Packed, columns: int, dtype: torch.dtype, biased: bool = False) -> Self:
        is_tall = len(packed.codes) >= _TALL and not packed.codes.is_cpu
        return cls(dtype, columns, 2 * packed.codes.shape[2], packed.column_scales is not None, biased, is_tall)

    def error(self, backend: str, trial: Trial) -> float:
        """With each number of input rows that has code of its own. A tall matrix repeats a short one."""
        packed = self._matrix(trial)
        weight = reference.dequantize(packed, self.columns, torch.float64)
        rows = torch.arange(_TALL + 6 if self.tall else _ROWS, device=trial.device) % _ROWS
        packed = shards.rows(packed, rows)
        bias = trial.randn(len(rows), dtype=self.dtype) if self.biased else None
        errors = []
        for count in (1, 2, 7, 16) if backend == "cuda" else (1, 2, 7, 16, 35):
            x = trial.randn(count, self.columns, dtype=self.dtype)
            want = F.linear(x.double(), weight)[:, rows] + (0 if bias is None else bias)
            errors.append(relative_error(trial.run(launching.fused_linear, x, packed, bias, backend), want))
        return worst(errors)


@dataclass(frozen=True)
class ExpertsVariant(_OfAMatrix):
    kernel = "BOF4 experts"

    def _product(self, backend: str, x: Tensor, packed: Packed, ends: Tensor, transposed: bool) -> Tensor:
        if backend != "triton":
            return on_cpu.grouped(x, packed, ends, backend == INT8)
        from centrifuge.kernels.bof4 import _launch

        return _launch.grouped(x, packed, ends, self.columns, transposed)

    def error(self, backend: str, trial: Trial) -> float:
        """With few rows for each expert. Triton's also takes many, and the gradient."""
        packed = self._matrix(trial, _EXPERTS)
        stack = reference.dequantize(packed, self.columns, torch.float64).unflatten(0, (_EXPERTS, -1))
        few, many = [1, 1, 3, 12], [70, 70, 90, 91]
        errors = []
        for shares, transposed in (
            [(few, False), (many, False), (many, True)] if backend == "triton" else [(few, False)]
        ):
            ends = trial.tensor(shares, torch.int32)
            x = trial.randn(shares[-1], _ROWS if transposed else self.columns, dtype=self.dtype)
            want = reference.grouped(x.double(), stack.mT if transposed else stack, ends)
            errors.append(relative_error(trial.run(self._product, backend, x, packed, ends, transposed), want))
        return worst(errors)


@dataclass(frozen=True)
class QuantizeVariant(Variant):
    kernel = "BOF4 quantizing"

    block: int
    signed: bool
    absolute: bool
    search: bool

    @property
    def computes_in(self) -> torch.dtype:
        return torch.float32

    def tolerance(self, backend: str, device: torch.device) -> float:
        return 2e-3

    def error(self, backend: str, trial: Trial) -> float:
        """By how much its loss differs from the reference's. Their codes may differ in a near tie."""
        name = "bof4-s" if self.signed else "bof4"
        recipe = Recipe(name, metric="mae" if self.absolute else "mse", block_size=self.block, search=self.search)
        method = method_of(recipe, self.dtype)
        columns = 2 * self.block + 19
        weight = (trial.randn(_ROWS, columns) ** 3 / 50).to(self.dtype)  # with many outliers
        importance = 1 + trial.randn(columns).abs()
        levels = trial.tensor(method.levels, torch.float32)

        def loss(codes: Tensor, scales: Tensor, outliers: Tensor) -> Tensor:
            chosen = levels[torch.stack((codes & 15, codes >> 4), -1).flatten(2).int()]
            rounded = (chosen * reference.from_bits(scales)[..., None]).flatten(1)[:, :columns]
            errors = (rounded - weight.masked_fill(outliers, 0)).abs()
            return (importance * (errors if self.absolute else errors.square())).sum()

        got = trial.run(launching.blocks, weight, importance, method, backend)
        want = reference.quantize(weight, importance, method)
        other_outliers = float((got[2] != want[2]).sum() / got[2].numel())
        return worst((relative_error(loss(*got), loss(*want)), other_outliers))
