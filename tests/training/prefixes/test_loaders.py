"""`whole_step` on a data loader, in the loops of accelerate and Lightning."""

import copy
import warnings

import pytest
import torch
from micro_batches import completions, own_loss
from models import build
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader
from trainers import assert_same_update

import centrifuge

CACHED = [0, 40, 40, 0, 0, 40, 0]  # of seven micro-batches, four to a step


def loader():
    return DataLoader([{name: x[0] for name, x in batch.items()} for batch in completions(7)])


def assert_trains_alike(train):
    """`train(model, wrap)` runs two epochs, and returns each micro-batch's cached rows if the model is patched."""
    stock = build()
    start, model = parameters_to_vector(stock.parameters()).detach(), centrifuge.patch(copy.deepcopy(stock))
    assert train(model, lambda data, own: centrifuge.whole_step(data, own, accumulation=4)) == CACHED * 2
    train(stock, lambda data, _: data)
    assert_same_update(*(parameters_to_vector(each.parameters()).detach() - start for each in (model, stock)))


def cached_rows_of(model):
    return [centrifuge.last_step(model).rows["cached"]] if "_centrifuge_patch" in vars(model) else []


def test_under_accelerate_the_short_last_step_ends_with_the_loader():
    from accelerate import Accelerator

    def train(model, wrap):
        accelerator, rows, syncs = Accelerator(cpu=True, gradient_accumulation_steps=4), [], []
        model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader())
        for _ in range(2):
            for batch in wrap(data, model):
                with accelerator.accumulate(model):
                    accelerator.backward(own_loss(model, batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                rows += cached_rows_of(model)
                syncs.append(accelerator.sync_gradients)
        assert syncs == [False, False, False, True, False, False, True] * 2
        return rows

    assert_trains_alike(train)


def test_under_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    def train(model, wrap):
        rows = []

        class Tuner(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def train_dataloader(self):
                return wrap(loader(), self.model)

            def training_step(self, batch, _):
                loss = own_loss(self.model, batch)
                rows.extend(cached_rows_of(self.model))
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options = {"max_epochs": 2, "accumulate_grad_batches": 4, "gradient_clip_val": 1.0, "accelerator": "cpu"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            lightning.Trainer(default_root_dir=tmp_path, **options, **quiet).fit(Tuner())
        return rows

    assert_trains_alike(train)


def test_an_optimizer_whose_closure_leaves_gradient_pending_does_not_step():
    model = centrifuge.patch(build())
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), parameters_to_vector(model.parameters())
    turns = centrifuge.whole_step(completions(), model)
    own_loss(model, next(turns)).backward()
    with pytest.raises(RuntimeError, match="optimizer was called before the last"):
        optimizer.step(lambda: own_loss(model, next(turns)).backward())
    assert torch.equal(before, parameters_to_vector(model.parameters()))


def test_a_loop_that_is_left_in_mid_step_leaves_no_usable_gradient():
    model = centrifuge.patch(build())
    for batch in centrifuge.whole_step(loader(), model, accumulation=4):
        own_loss(model, batch).backward()
        break
    with pytest.raises(RuntimeError, match="gradient is incomplete"):
        model.model.norm.weight.grad.sum()


@pytest.mark.parametrize("accumulation", [0, 1.5, True])
def test_a_bad_accumulation(accumulation):
    with pytest.raises(ValueError, match="accumulation is the number"):
        centrifuge.whole_step(loader(), centrifuge.patch(build()), accumulation=accumulation)
