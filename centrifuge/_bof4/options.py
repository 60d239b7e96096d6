"""BOF4's options, with their defaults and checks. The command line reads them, so this imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from centrifuge._bof4.levels import BLOCK_SIZES, METRICS

VARIANTS = "bof4-s", "bof4", "nf4"
COMPUTE_DTYPES = "bfloat16", "float16", "float32", "int8"


@dataclass
class Recipe:
    """The fields are described at `BOF4Config`, which adds what transformers needs."""

    variant: str = "bof4-s"
    metric: str = "mse"
    block_size: int = 64
    outlier_quantile: float | None = 0.95
    search: bool = True
    column_scales: bool | None = field(default=None, kw_only=True)
    compute_dtype: Any = field(default=None, kw_only=True)

    @property
    def scales_columns(self) -> bool:
        return self.search if self.column_scales is None else self.column_scales

    def __post_init__(self) -> None:
        self.compute_dtype = self.compute_dtype and str(self.compute_dtype).removeprefix("torch.")
        self.check()

    def check(self) -> None:
        allowed: dict[str, Any] = {
            "variant": VARIANTS,
            "metric": METRICS,
            "block_size": BLOCK_SIZES,
            "search": (True, False),
            "column_scales": (True, False, None),
            "compute_dtype": (*COMPUTE_DTYPES, None),
        }
        for name, values in allowed.items():
            if (value := getattr(self, name)) not in values or type(value) not in map(type, values):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, values))}; got {value!r}")
        if not ((q := self.outlier_quantile) is None or (isinstance(q, float) and 1e-6 <= q <= 1 - 1e-6)):
            raise ValueError(f"outlier_quantile must lie between 0 and 1, or be None for no outliers; got {q!r}")
        if self.variant == "nf4" and self.metric != "mse" and not self.search:
            raise ValueError("metric has no effect on NF4's levels without the search; leave it out")
