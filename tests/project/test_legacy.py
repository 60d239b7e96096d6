"""Released pickles keep opening. The samples are frozen."""

import pickle
import pickletools
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import grouped
from tiny import tiny

import centrifuge
from centrifuge import pickles

SAMPLES = Path(__file__).parents[1] / "samples/pickles-v1"


def load(name):
    return torch.load(SAMPLES / f"{name}.pt", weights_only=False)


@torch.no_grad()
def assert_same_logits(model, ids, want):
    torch.testing.assert_close(model(ids).logits[0, -8:], want, atol=1e-4, rtol=0)


@pytest.fixture
def best_keys_alone(monkeypatch):
    """The samples' logits are of sparse attention that gives the dropped keys no share of the softmax.

    That share is no setting, so a pickle does not hold it. Without it, the logits show that all else is whole.
    """
    monkeypatch.setattr("centrifuge._quoka.planning.MOST_WEIGHT", 1)


@pytest.fixture(scope="module")
def stock():
    """The same model with no patch. If it fails, transformers has broken its own pickles."""
    try:
        assert_same_logits(**(sample := load("stock")))
    except (AttributeError, ImportError) as error:
        pytest.skip(f"this transformers cannot run a pickle from 5.27: {error}")
    return sample


def test_a_patched_model_goes_on_with_its_schedule(stock):
    model, ids, want = load("patched").values()
    model(ids, labels=ids, reference_loss=torch.zeros(ids.shape), use_cache=False).loss.backward()
    assert centrifuge.last_step(model).keep.sum() in (24, 25)
    torch.testing.assert_close(model.model.layers[0].self_attn.k_proj.weight.grad, want)
    assert_same_logits(centrifuge.unpatch(model).eval(), ids, stock["want"])


@pytest.mark.parametrize(("name", "undo"), [("prefill", centrifuge.unpatch), ("quantized", None)])
def test_a_model_for_inference(name, undo, stock, best_keys_alone):
    model, ids, want = load(name).values()
    assert (want - stock["want"]).abs().max() > 0.01
    assert_same_logits(model, ids, want)
    if undo:
        assert_same_logits(undo(model), ids, stock["want"])
    else:
        assert_same_logits(model.dequantize(), ids, want)


@torch.no_grad()
def test_modules_and_a_result(best_keys_alone):
    modules, x, want, result = load("modules").values()
    assert {type(module).__name__ for module in modules.values()} == set(centrifuge.nn.__all__)
    for name, module in modules.items():
        torch.testing.assert_close(module(*[x] * (3 if name in ("attention", "quoka") else 1)), want[name])
    assert result == centrifuge.degradation_test([1, 1, 1], [0, 0, 1])


@pytest.mark.parametrize(
    "name",
    ["reference._bof4_solver:main", "integrations._vllm:register", "ops._linear:filtered_linear", "nn._bof4:Recipe"],
)
def test_old_paths_serve_pickles_and_no_program(name):
    with pytest.raises((ImportError, AttributeError)):
        pkgutil.resolve_name(f"centrifuge.{name}")
    assert not hasattr(centrifuge.ops, "__path__")


def test_a_pickle_opens_in_a_process_that_has_not_imported_the_package():
    script = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False)['modules']).__name__)"
    assert subprocess.check_output([sys.executable, "-c", script, SAMPLES / "modules.pt"], text=True).strip()


@pytest.mark.exhaustive
def test_a_new_process_needs_only_the_import(tmp_path):
    """A stored program calls ops, which must be registered."""
    layer, x = centrifuge.nn.BOF4Linear(4, 4), torch.ones(1, 4)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    script = f"""
import centrifuge, torch
print(torch.export.load("layer.pt2").module()(torch.ones(1, 4)).sum().item())
torch.load({str(SAMPLES / "modules.pt")!r}, weights_only=False)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(printed) == pytest.approx(layer(x).sum().item(), abs=1e-5)


@pytest.mark.parametrize("name", ["experts", "hybrid"])
def test_pickles_of_version_2(name, stock):
    model, ids, want = torch.load(SAMPLES.with_name("pickles-v2") / f"{name}.pt", weights_only=False).values()
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    assert centrifuge.last_step(model).rows["dropped"]
    assert_same_logits(model.eval(), ids, want)


def test_a_pickle_of_version_3(stock, best_keys_alone):
    model, ids, want = torch.load(SAMPLES.with_name("pickles-v3") / "patched.pt", weights_only=False).values()
    model(ids, labels=ids, use_cache=False).loss.backward()
    assert centrifuge.last_step(model).keep.sum() in (24, 25)  # halfway through its schedule
    assert_same_logits(model.eval(), ids, want)
    assert_same_logits(centrifuge.unpatch(model), ids, stock["want"])


def test_a_new_pickle_names_no_class_of_ours_and_a_newer_one_is_refused(monkeypatch):
    model = centrifuge.patch(centrifuge.patch_prefill(tiny("lfm2")), centrifuge.DropSchedule(0.5, 0.2, steps=9))
    model(**grouped()).loss.backward()
    strings = {x for _, x, _ in pickletools.genops(pickle.dumps(model)) if isinstance(x, str)}
    assert {x for x in strings if x.startswith("centrifuge")} == {"centrifuge.pickles"}
    monkeypatch.setattr(pickles, "VERSION", 4)
    newer = pickle.dumps(model)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="format 4; upgrade"):
        pickle.loads(newer)
