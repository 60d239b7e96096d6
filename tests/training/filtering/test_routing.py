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


class Rolled(Sorted):
    def forward(self, hidden):
        return self.expert(hidden.flatten(0, 1).roll(1, 0)).roll(-1, 0).view_as(hidden)


def test_rows_that_are_rolled_with_no_index():
    model, stock = build(), build()
    for layer in (*model.model.layers, *stock.model.layers):
        layer.mlp = Rolled(layer.mlp, None)
        layer.mlp.unused = nn.Parameter(torch.ones(2, 2), requires_grad=False)  # a matrix, so the tape sees its ops
    assert step_error(centrifuge.patch(model, 0.5), stock, tokens(), input_ids=tokens()) < 1e-4
