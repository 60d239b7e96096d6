"""An image goes through the tower once, and its prompt through the decoder once, also while the tower trains."""

import copy

import numpy
import pytest
import torch
from cutting import AGAIN, PROMPT, SHARED, step_of, watch_calls
from images import IMAGE, about_images, vision_model
from micro_batches import accumulate, own_loss
from models import checkpointed, gradient_error, is_before
from torch.utils.flop_counter import FlopCounterMode

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.prefixes import media

BOUND = 1e-3
KINDS = "idefics3", "gemma3", "qwen3_5", "qwen2_5_vl", "qwen3_vl", "got"


@pytest.fixture
def calls(monkeypatch):
    return watch_calls(monkeypatch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.rare(when=lambda kind: kind in KINDS[3:])
def test_two_images_in_a_step(kind, calls):
    """Their prompts have the same tokens."""
    stock, describe = vision_model(kind)
    batches = about_images(describe, [(0, 4)] * 4 + [(1, 4)] * 4, 1, left_padding=3 * (not is_before("5.27")))
    rows = step_of(checkpointed(stock), batches, bound=BOUND)
    assert rows == pytest.approx(SHARED * 2, abs=3)  # most models can leave the padding out
    assert sum(has_images for _, _, has_images in calls) == 4


def test_the_work_of_the_tower_and_of_the_decoder():
    stock, describe = vision_model("idefics3")
    model, batches = (
        centrifuge.patch(copy.deepcopy(checkpointed(stock))),
        about_images(describe, [(0, 4)] * 8, 1, 192, 224),
    )
    accumulate(model, centrifuge.whole_step(batches, model))
    work = []
    for each, turns in ((model, centrifuge.whole_step(batches, model)), (stock, batches)):
        with FlopCounterMode(display=False) as counter:
            accumulate(each, turns)
        counts = {name.rpartition(".")[2]: sum(x.values()) for name, x in counter.get_flop_counts().items()}
        work.append(numpy.array([counts["vision_model"], counts["Global"] - counts["vision_model"]]))
    assert (work[0] / work[1] < [0.25, 0.35]).all()


@pytest.mark.parametrize("per_row", [1, 2])
def test_images_of_several_sizes_in_one_micro_batch(per_row, calls):
    stock, describe = vision_model("qwen2_5_vl")
    one, other = [(0, 4), (2, 8)][:per_row], [(1, 12), (3, 4)][:per_row]
    (batch,) = about_images(describe, [*one, *other, *one, *other, *one, *other], 6, per_row=per_row)
    batch["attention_mask"][0, -4:] = 0  # with labels there, so their positions count too
    model = centrifuge.patch(copy.deepcopy(stock))
    for each in (model, stock):
        own_loss(each, batch).backward()
    assert calls == [(2, PROMPT, True), (6, 20, False)]
    assert gradient_error(model, stock) < BOUND


def test_scattered_images_are_sorted():
    stock, describe = vision_model("gemma3")
    batches, model = about_images(describe, [(0, 4), (1, 4)] * 3, 1), centrifuge.patch(copy.deepcopy(stock))
    accumulate(stock, batches)
    steps = accumulate(model, centrifuge.whole_step(batches, model, reorder=True))[1]
    assert [step.rows["cached"] for step in steps] == [0, PROMPT, 0] * 2
    assert gradient_error(model, stock) < BOUND


def test_an_image_that_differs_where_the_plan_could_not_see_it(monkeypatch):
    monkeypatch.setattr(media, "digest", lambda _: 7)
    stock, describe = vision_model("gemma3")
    batches = about_images(describe, [(0, 4)] * 4, 1)
    batches[2]["pixel_values"][0, 0, 0, 0] += 5
    with pytest.warns(UserWarning, match=f"{AGAIN}the model's inputs for the same tokens differ"):
        assert step_of(stock, batches, bound=BOUND) == [0, PROMPT, 0, 0]


def test_images_that_the_plan_was_not_given():
    stock, describe = vision_model("gemma3")
    batches = about_images(describe, [(i, 4) for i in range(4)], 1)
    pixels = {id(batch): batch.pop("pixel_values") for batch in batches}
    with pytest.warns(UserWarning, match=f"{AGAIN}the micro-batches that were planned do not hold their images"):
        rows = step_of(stock, batches, loss=lambda m, x: own_loss(m, x | {"pixel_values": pixels[id(x)]}), bound=BOUND)
    assert not any(rows)


def test_text_and_images_in_one_step():
    stock, describe = vision_model("qwen2_5_vl")
    batches = about_images(describe, [(0, 4)] * 4, 1)
    texts = [{name: x[name].masked_fill(x[name] == IMAGE, 9) for name in ("input_ids", "labels")} for x in batches]
    assert step_of(stock, batches + texts, bound=BOUND) == SHARED * 2


@pytest.mark.filterwarnings("ignore:Centrifuge")
@pytest.mark.parametrize("has_suffix", [False, True])
def test_a_prompt_whose_tokens_see_each_other_is_not_cut(has_suffix, calls):
    stock, describe = vision_model("paligemma")
    batches = about_images(describe, [(0, 4)] * 4, 1)
    for batch in batches:
        batch["token_type_ids"][:, 130:] = has_suffix
    assert not any(step_of(stock, batches, bound=BOUND))
    assert not calls


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_generation_reads_an_image_once(kind):
    stock, describe = vision_model(kind)
    (batch,) = about_images(describe, [(0, 4), (1, 4), (0, 4), (0, 4)], 4, 39, 40)
    batch = {name: x[:, :39] if x.shape == (4, 40) else x for name, x in batch.items() if name != "labels"}
    model, sizes, found = centrifuge.patch(copy.deepcopy(stock.eval())), [], []
    tower = model.get_encoder("image")
    tower.register_forward_hook(lambda _, __, output: sizes.append(len(output.last_hidden_state)))
    options = {"do_sample": True, "max_new_tokens": 5, "suppress_tokens": [IMAGE], "pad_token_id": 0}
    with patch_of(model, TRAINING).reading_prompts_once():
        for each in (model, stock):
            torch.manual_seed(0)
            found.append(each.generate(**batch, **options))
    assert torch.equal(*found)
    assert sizes == [2 * (1 if kind == "idefics3" else 16)]


@pytest.mark.parametrize(
    ("shape", "rows", "counts"),
    [
        ((3, 3, 8, 8), ["xx..", "xx..", "xx.."], [1, 1, 1]),
        ((3, 3, 8, 8), ["x.x.", "....", "x..."], [2, 0, 1]),
        ((3, 3, 8, 8), ["xxxx", "....", "xx.."], [2, 0, 1]),
        ((24, 12), ["x...", "xxx.", "xx.."], [4, 12, 8]),
        ((2, 5, 3, 8, 8), ["x.x.", "x..."], [1, 1]),
        ((5, 3, 8, 8), ["xxx.", "x..."], None),
    ],
)
def test_whose_each_image_is(shape, rows, counts):
    sequences = [numpy.array([IMAGE if mark == "x" else 1 for mark in row]) for row in rows]
    parts = media.split({"pixel_values": torch.zeros(shape)}, sequences, [IMAGE])
    assert (parts and [len(part.get("pixel_values", ())) for part in parts]) == counts
