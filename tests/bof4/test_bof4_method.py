"""The levels, OPQ, the scale search and error feedback do what their definitions say."""

import functools
import itertools

import pytest
import torch
from backends import ALL, device_of
from torch import nn

from centrifuge._bof4 import levels as bof4_levels
from centrifuge._bof4 import quantizer, reference, solver
from centrifuge._bof4.methods import method_of
from centrifuge._bof4.options import Recipe

PLAIN = {"search": False, "outlier_quantile": None}
# Blumenberg, Graave and Fingscheidt, arXiv 2505.06653, appendix C.
PUBLISHED = {
    ("bof4", "mae", 64): (
        -1.00000, -0.70263, -0.52727, -0.39467, -0.28321, -0.18353, -0.09031, 0.00000,
        0.07896, 0.15988, 0.24499, 0.33722, 0.44136, 0.56578, 0.72992, 1.00000,
    ),
    ("bof4", "mse", 64): (
        -1.00000, -0.75352, -0.57920, -0.43860, -0.31677, -0.20599, -0.10154, 0.00000,
        0.08872, 0.17938, 0.27415, 0.37582, 0.48849, 0.61871, 0.77905, 1.00000,
    ),
    ("bof4-s", "mae", 64): (
        -0.80188, -0.60761, -0.46883, -0.35596, -0.25762, -0.16775, -0.08274, 0.00000,
        0.07894, 0.15980, 0.24485, 0.33715, 0.44126, 0.56568, 0.72981, 1.00000,
    ),
    ("bof4-s", "mse", 32): (
        -0.87328, -0.69074, -0.54370, -0.41737, -0.30389, -0.19860, -0.09816, 0.00000,
        0.09259, 0.18705, 0.28552, 0.39071, 0.50628, 0.63797, 0.79564, 1.00000,
    ),
    ("bof4-s", "mse", 64): (
        -0.85685, -0.66929, -0.52353, -0.40049, -0.29106, -0.19001, -0.09385, 0.00000,
        0.08877, 0.17948, 0.27431, 0.37602, 0.48865, 0.61886, 0.77914, 1.00000,
    ),
    ("bof4-s", "mse", 128): (
        -0.83739, -0.64625, -0.50286, -0.38362, -0.27838, -0.18157, -0.08965, 0.00000,
        0.08509, 0.17208, 0.26321, 0.36133, 0.47075, 0.59890, 0.76103, 1.00000,
    ),
    ("bof4-s", "mse", 256): (
        -0.81468, -0.62218, -0.48205, -0.36697, -0.26599, -0.17337, -0.08558, 0.00000,
        0.08151, 0.16491, 0.25244, 0.34703, 0.45315, 0.57885, 0.74186, 1.00000,
    ),
}  # fmt: skip


def rounded(weight, backend="cpu", moments=None, **options):
    packed = quantizer.quantize(weight.to(device_of(backend)), Recipe(**options), backend, "w", moments)
    return reference.dequantize(packed, weight.shape[1], torch.float32).cpu(), packed


def error(weight, power=2, **options):
    return (rounded(weight, **options)[0] - weight).abs().pow(power).mean().item()


def test_the_table_is_the_solvers_and_matches_the_paper():
    assert set(bof4_levels.BOF4) == set(itertools.product(("bof4", "bof4-s"), ("mse", "mae"), (32, 64, 128, 256)))
    for key, levels in bof4_levels.BOF4.items():
        assert solver.solve(*key) == pytest.approx(levels, abs=2e-6)
    for key, levels in PUBLISHED.items():
        assert bof4_levels.BOF4[key] == pytest.approx(levels, abs=5e-4)


def test_gaussian_errors_and_the_threshold_are_the_known_ones():
    weight = torch.randn(1024, 2048)
    for variant, expected in {"nf4": 0.008458, "bof4": 0.007986, "bof4-s": 0.007346}.items():
        assert error(weight, variant=variant, **PLAIN) == pytest.approx(expected, rel=4e-3)
    assert method_of(Recipe()).threshold(64) == pytest.approx(3.352402)
    assert error(weight) < 0.78 * 0.008458


def test_nf4_is_that_of_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(32, 256).bfloat16().float()
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert ((rounded(weight, variant="nf4", **PLAIN)[0] - theirs).abs() > 1e-6).float().mean() < 1e-3


@pytest.mark.parametrize("block_size", [32, 64, 128, 256])
@pytest.mark.parametrize("variant", ["bof4", "bof4-s"])
def test_each_metric_wins_on_its_own_error_and_the_search_never_loses(variant, block_size):
    weight, options = torch.randn(256, 1024), {"variant": variant, "block_size": block_size}
    for (metric, power), other in ((("mse", 2), "mae"), (("mae", 1), "mse")):
        for search in (False, True):
            assert error(weight, power, metric=metric, search=search, **options) < error(
                weight, power, metric=other, search=search, **options
            )
        plain, searched = (
            (rounded(weight, metric=metric, search=search, column_scales=False, **options)[0] - weight)
            .abs()
            .pow(power)
            .view(-1, block_size)
            for search in (False, True)
        )
        assert (searched.sum(1) <= plain.sum(1) * 1.0001).all()
        assert searched.sum() < 0.98 * plain.sum()


@pytest.mark.parametrize("backend", ALL)
def test_outliers_and_signed_scales_by_their_definition(backend):
    weight = (torch.randn(6, 128) ** 3).bfloat16().float()
    dense, packed = rounded(weight, backend, search=False)
    blocks = weight.view(6, 2, 64)
    outliers = (blocks.abs() > 3.352402 * blocks.std(-1, keepdim=True)).view(6, 128)
    assert outliers.any()
    assert packed.outlier_columns.tolist() == outliers.nonzero()[:, 1].tolist()
    assert packed.outlier_starts.diff().tolist() == outliers.sum(1).tolist()
    assert torch.equal(dense[outliers], weight[outliers])
    rest = weight.masked_fill(outliers, 0).view(6, 2, 64)
    peaks = rest.take_along_dim(rest.abs().argmax(-1, keepdim=True), -1)[..., 0]
    assert torch.equal(reference.from_bits(packed.scales).cpu(), peaks)


@pytest.mark.parametrize("backend", ALL)
def test_zero_constant_tiny_and_huge_blocks(backend):
    weight = torch.randn(70) * torch.tensor([0, 1, 1, 1e-30, 1e30, 1])[:, None]
    weight[1], weight[2, 1:], weight[5] = -0.5, 0, torch.finfo(torch.float32).max
    dense, packed = rounded(weight, backend)
    assert torch.equal(dense[:2], weight[:2])
    assert not dense[2, 1:].any()
    assert packed.outlier_starts[2] == 0  # a constant block is not all outliers
    assert ((dense.double() - weight).norm(dim=1) <= 0.1 * weight.double().norm(dim=1)).all()


def test_the_largest_fp16_weights_stay_finite():
    weight = torch.full((2, 64), 65504.0).half()
    weight[1, 1:] = 1
    assert reference.dequantize(rounded(weight)[1], 64, torch.float16).isfinite().all()


def test_column_scales_round_small_columns_as_finely_as_the_rest():
    weight = torch.randn(400, 256) * torch.logspace(-3, 3, 400)[:, None]
    weight[:, ::64] *= 0.1
    for options, least, most in (({}, 0.05, 0.1), ({"column_scales": False}, 0.3, 1)):
        errors = (rounded(weight, **options)[0] - weight)[:, ::64].norm(dim=1) / weight[:, ::64].norm(dim=1)
        assert least < errors.median() < most


def test_the_search_favours_small_columns_and_only_those():
    unscaled = functools.partial(rounded, column_scales=False)
    weight = torch.randn(400, 256) * torch.logspace(-3, 3, 400)[:, None]
    assert torch.equal(unscaled(weight)[0][:9], unscaled(weight[:9])[0])  # alike columns count alike
    weight[:, ::64] *= 0.3
    together, apart = unscaled(weight)[0], torch.cat([unscaled(rows)[0] for rows in weight.split(20)])
    ours, plain = (((x - weight) / weight.std(1, keepdim=True))[:, ::64].square().sum() for x in (together, apart))
    assert ours < 0.7 * plain


def test_error_feedback_lowers_the_error_of_the_outputs():
    mix = torch.randn(150, 150) * torch.logspace(0, -2, 150)[:, None]
    seen, unseen, weight = torch.randn(2000, 150) @ mix, torch.randn(500, 150) @ mix, torch.randn(40, 150) ** 3
    seen[:, 9] = unseen[:, 9] = 0  # an input that is never used
    plain, fed = ((unseen @ (rounded(weight, moments=m)[0] - weight).T).square().sum() for m in (None, seen.T @ seen))
    assert fed < 0.4 * plain
    plain = {"column_scales": False}
    assert torch.equal(rounded(weight, moments=torch.eye(150), **plain)[0] != 0, rounded(weight, **plain)[0] != 0)
    assert error(weight, moments=torch.zeros(150, 150), **plain) == pytest.approx(error(weight, **plain), rel=1e-3)
    assert error(weight, moments=torch.zeros(150, 150)) < 1.3 * error(weight)


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "fp4"},
        {"metric": "l2"},
        {"block_size": 48},
        {"block_size": 64.0},
        {"search": 11},
        {"outlier_quantile": 1.0},
        {"outlier_quantile": True},
        {"metric": "mae", "variant": "nf4", "search": False},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Recipe(**options)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_that_are_not_finite(value, dtype):
    weight = nn.Linear(70, 9, dtype=dtype).weight.detach()
    weight[4, 33] = value
    with pytest.raises(ValueError, match="w has NaN or infinite"):
        rounded(weight)
