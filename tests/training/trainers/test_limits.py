"""The limits of `--verify`, on sketches with noise of a known kind."""

import pytest
import torch

from centrifuge._training.trainers.limits import Comparison, Difference


def compared(scale, sideways, along=0.0, draws=6):
    """Ours is `scale` times the stock gradient. Rounding turns each by `sideways`, and stretches it by `along`."""
    stock = {kind: torch.randn(4096) for kind in "ab"}

    def rounded(scale):
        stretch = scale + along * torch.randn(())
        return Difference.of({kind: stretch * x + sideways * torch.randn(4096) for kind, x in stock.items()}, stock)

    return Comparison(Difference.of({}, stock), rounded(scale), [rounded(1) for _ in range(draws)])


def test_a_gradient_that_is_too_short_is_caught_within_the_noise_of_each_kind():
    """A pretrained model in bf16 has about this much."""
    assert compared(0.94, sideways=0.05).excess().where == "the length of the whole gradient"
    assert not compared(0.94, sideways=0.15, draws=1).is_clearly_right


@pytest.mark.parametrize(("sideways", "along"), [(0.05, 0), (0.05, 0.02), (0.01, 0.05)])
def test_right_gradients_pass_also_where_rounding_stretches_them(sideways, along):
    """As it does DPO's, whose gradient has a factor that depends on sums of log-probabilities."""
    assert sum(compared(1, sideways, along).excess() is not None for _ in range(200)) <= 3


def test_a_right_gradient_needs_one_draw():
    assert compared(1, sideways=0.05, draws=1).is_clearly_right
