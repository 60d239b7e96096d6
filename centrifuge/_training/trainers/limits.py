"""How far our gradient may be from the stock model's, given how far rounding alone moves that."""

import math
import statistics
from typing import NamedTuple

import torch

from centrifuge._training.trainers.sketches import Sketch

_TIMES_THE_NOISE = 4
# In fp32 the noise is so small that a sum in another order may exceed it. So these shares are always allowed: of the
# gradient of that kind of parameter, and of the whole gradient.
_OF_THE_KIND = 1e-3
_OF_THE_WHOLE = 1e-5
_ALONG = 0.25  # the share of the noise that may always lie along the gradient


class Difference(NamedTuple):
    """Of another gradient from the stock one."""

    norms: dict[str, float]  # for each kind of parameter
    along: float  # its part in the direction of the stock gradient, by which it makes that longer or shorter

    @classmethod
    def of(cls, other: Sketch, stock: Sketch) -> "Difference":
        zero = torch.zeros(())
        parts = {kind: other.get(kind, zero).double() - stock.get(kind, zero).double() for kind in other | stock}
        length = math.hypot(*(float(x.double().norm()) for x in stock.values()))
        product = sum(float(parts[kind] @ x.double()) for kind, x in stock.items())
        return cls({kind: float(x.norm()) for kind, x in parts.items()}, product / length if length else 0.0)

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms.values())


class Excess(NamedTuple):
    where: str
    times: float  # what rounding explains


class Comparison(NamedTuple):
    stock: Difference  # from no gradient at all, so that it has the stock gradient's own norms
    ours: Difference
    noises: list[Difference]  # one for each draw

    @property
    def noise(self) -> float:
        return statistics.median(x.norm for x in self.noises)

    def _limit(self, kind: str) -> float:
        always = _OF_THE_KIND * self.stock.norms.get(kind, 0) + _OF_THE_WHOLE * self.stock.norm
        return _TIMES_THE_NOISE * max(x.norms.get(kind, 0) for x in self.noises) + always

    @property
    def _always_along(self) -> float:
        return _ALONG * self.noise + _OF_THE_KIND * self.stock.norm

    def excess(self) -> Excess | None:
        """The kind of parameter that is furthest beyond its limit; or else the gradient's length, if that is.

        Rounding mostly turns a gradient, and a part that is lost shortens it. So the length shows a smaller loss.
        """
        beyond = [kind for kind, x in self.ours.norms.items() if not x <= self._limit(kind)]
        if beyond:
            found = (Excess(kind, self.ours.norms[kind] / self._limit(kind)) for kind in beyond)
            return max(found, key=lambda x: x.times)
        usual = math.sqrt(statistics.fmean(x.along**2 for x in self.noises))
        times = abs(self.ours.along) / (_TIMES_THE_NOISE * usual + self._always_along)
        return Excess("the length of the whole gradient", times) if times > 1 else None

    @property
    def is_clearly_right(self) -> bool:
        """Or else more draws of the noise must tell, as one may be unusually large or small."""
        return self.excess() is None and abs(self.ours.along) <= self._always_along
