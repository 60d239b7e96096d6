import dataclasses
from collections.abc import Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from centrifuge._bof4 import storage
from centrifuge._bof4.options import Recipe

METHOD = "bof4"


@dataclasses.dataclass
class BOF4Config(Recipe, QuantizationConfigMixin):
    """How to quantize, for `from_pretrained(quantization_config=...)`, `quantize` and `BOF4Linear.from_linear`.

    Args:
        variant: "bof4-s", whose scales keep the sign of a block's largest weight; "bof4"; or "nf4", for comparison.
        metric: the error that the levels and the search keep small, "mse" or "mae".
        block_size: how many weights share a scale: 32, 64, 128 or 256.
        outlier_quantile: weights beyond this quantile of a Gaussian block's maximum stay in 16 bits. None keeps none.
        search: whether to search for each block's best scale, rather than take its largest weight.
        skip: modules to leave as they are, besides the head and tied weights. Each is a run of whole parts of a
            module's name, such as "down_proj", "layers.0" or "layers.*.mlp".
    """

    skip: Sequence[str] = ()
    quant_method: str = dataclasses.field(default=METHOD, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip or ())
        if not all(isinstance(name, str) and name for name in self.skip):
            raise TypeError(f"skip must hold names of modules; got {self.skip!r}")
        self.quant_method, self.format_version = METHOD, storage.VERSION

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = dict(config_dict)
        options.pop("quant_method", None)
        storage.check_version(options.pop("format_version", storage.VERSION), "quantization_config")
        return super().from_dict(options, return_unused_kwargs, **kwargs)
