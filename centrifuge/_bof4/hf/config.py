import copy
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from centrifuge._bof4 import libraries, storage
from centrifuge._bof4.hf.base import RECORD, Base
from centrifuge._bof4.options import Recipe

METHOD = "bof4"


def _from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    """The options in a config.json or a pickle. Version 1 had no column scales, and quantized encoders too."""
    options = dict(stored)
    storage.check_version(version := options.pop("format_version", storage.VERSION), "quantization_config")
    return options | {"column_scales": False, "vision": True} if version == 1 else options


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
        column_scales: whether each input column gets a scale of its own. None does as `search` does.
        compute_dtype: that of the products, if not the input's. "int8" rounds few rows of input to 8 bits, on a CPU.
        vision: whether to quantize a language model's encoders of images and sound too.
        calibration: for `from_pretrained`, what `quantize` takes under this name. It is not saved.
        tokenizer: needed if `calibration` holds text.
    """

    skip: Sequence[str] = ()
    vision: bool = dataclasses.field(default=False, kw_only=True)
    calibration: Any = dataclasses.field(default=None, kw_only=True, repr=False, compare=False)
    tokenizer: Any = dataclasses.field(default=None, kw_only=True, repr=False, compare=False)
    base: Any = dataclasses.field(default=None, kw_only=True, repr=False, compare=False)  # set by `from_adapter`
    quant_method: str = dataclasses.field(default=METHOD, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip or ())
        if not all(isinstance(name, str) and name for name in self.skip):
            raise TypeError(f"skip must hold names of modules; got {self.skip!r}")
        if not isinstance(self.vision, bool):
            raise TypeError(f"vision must be True or False; got {self.vision!r}")
        if self.tokenizer is not None and self.calibration is None:
            raise ValueError("tokenizer is for calibration alone; pass calibration=... too, or leave it out")
        self.quant_method = METHOD
        libraries.fit()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = _from_stored(state)
        libraries.fit()

    def to_dict(self) -> dict[str, Any]:
        saved = {name: x for name, x in vars(self).items() if name not in ("calibration", "tokenizer", "base")}
        return copy.deepcopy(saved) | {"format_version": storage.VERSION}

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    @classmethod
    def from_adapter(cls, adapter: str | os.PathLike[str], revision: str | None = None) -> "BOF4Config":
        """The config with which `from_pretrained` gives the 4-bit weights that the adapter in this folder was trained
        on.
        """
        if (base := Base.of(adapter, revision)) is None:
            raise ValueError(f"{adapter} has no {RECORD}, so it was not saved from a model with BOF4 weights")
        return dataclasses.replace(cls.from_dict(base.quantization_config), base=base)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = _from_stored(config_dict)
        options.pop("quant_method", None)
        return super().from_dict(options, return_unused_kwargs, **kwargs)
