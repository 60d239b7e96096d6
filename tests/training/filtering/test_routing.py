"""Rows that have left the tokens' order never get another token's recorded result, however they were moved."""

import pytest
import torch
import torch.nn.functional as F
from models import build, step_error, tokens
from torch import nn

import centrifuge


def assigned(x, order):
    moved = torch.zeros_like(x)
    moved[order.argsort()] = x
    return moved


def assigned_in_slices(x, order):
    moved = torch.zeros_like(x)
    moved[:] = x[order]
    return moved


def copied_into_a_view(x, order):
    moved = torch.zeros_like(x)
    moved[:].copy_(x[order])
    return moved


def read_through_an_earlier_view(x, order):
    moved = torch.zeros_like(x)
    view = moved[:]
    moved[:] = x[order]
    return view


def spread(order, x):
    return order[:, None].expand_as(x)


MOVES = {
    "indexed": lambda x, order: x[order],
    "indexed by keywords": lambda x, order: x.index_select(dim=0, index=order),
    "passed by keyword": lambda x, order: torch.clone(input=x[order]),
    "looked up": lambda x, order: F.embedding(order, x),
    "assigned": assigned,
    "assigned in slices": assigned_in_slices,
    "copied into a view": copied_into_a_view,
    "read through an earlier view": read_through_an_earlier_view,
    "put": lambda x, order: torch.zeros_like(x).index_put((order.argsort(),), x),
    "copied by index": lambda x, order: torch.zeros_like(x).index_copy_(0, order.argsort(), x),
    "scattered": lambda x, order: torch.zeros_like(x).scatter(0, spread(order.argsort(), x), x),
}


class Sorted(nn.Module):
    """One expert that gets every token, in the order of their scores."""

    def __init__(self, expert, move):
        super().__init__()
        self.expert, self.move = expert, move

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        order = x[:, 0].argsort()
        return self.expert(self.move(x, order))[order.argsort()].view_as(hidden)


def sorting(move):
    model = build()
    for layer in model.model.layers:
        layer.mlp = Sorted(layer.mlp, move)
    return model


@pytest.mark.parametrize("move", MOVES)
def test_an_expert_with_as_many_rows_as_tokens(move):
    model, stock = centrifuge.patch(sorting(MOVES[move]), 0.5), sorting(MOVES[move])
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert centrifuge.last_step(model).rows["dropped"] > 0


class Shuffled(nn.Module):
    """Its expert gets the rows in another order, with no index that follows them."""

    def __init__(self, expert, there, back, ranks):
        super().__init__()
        self.expert, self.there, self.back, self.ranks = expert, there, back, ranks

    def forward(self, hidden):
        if self.ranks:
            hidden = hidden * hidden.topk(2).values[..., :1]
        return self.back(self.expert(self.there(hidden))).view_as(hidden)


def backwards(x):
    return x[:, torch.arange(x.shape[1] - 1, -1, -1)]


SHUFFLES = {
    "rolled": (lambda x: x.flatten(0, 1).roll(1, 0), lambda x: x.roll(-1, 0)),
    "flipped in each sequence": (lambda x: x.flip(1), lambda x: x.flip(1)),
    "indexed in each sequence": (backwards, backwards),
    "cut and joined": (
        lambda x: torch.cat(x.flatten(0, 1).tensor_split([1])[::-1]),
        lambda x: torch.cat((x[-1:], x[:-1])),
    ),
}


def shuffling(name, ranks=False, dropout=0.0):
    model = build()
    for layer in model.model.layers:
        layer.mlp = Shuffled(nn.Sequential(nn.Dropout(dropout), layer.mlp), *SHUFFLES[name], ranks)
    return model


@pytest.mark.parametrize(("name", "ranks"), [*((name, False) for name in SHUFFLES), ("rolled", True)])
def test_rows_that_are_moved_and_moved_back(name, ranks):
    model, stock = centrifuge.patch(shuffling(name, ranks), 0.5), shuffling(name, ranks)
    for _ in range(2):
        assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
        assert centrifuge.last_step(model).rows["dropped"] > 0


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"ranks": True}], ids=str)
@pytest.mark.parametrize("name", [*SHUFFLES][1:])
def test_moved_rows_are_refused_where_the_replay_needs_records(name, options):
    model = centrifuge.patch(shuffling(name, **options), 0.5)
    with pytest.raises(NotImplementedError, match="puts its tokens in another order"):
        model(input_ids=tokens(), labels=tokens())
