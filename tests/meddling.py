"""Ways in which users' code reads or changes a step, and layers that do not treat each row alone."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import TrainerCallback


def gradients_of(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def clamp_through_data(model):
    """This changes no version."""
    for gradient in gradients_of(model):
        gradient.data.clamp_(-0.01, 0.01)


def replace(model):
    for p in model.parameters():
        if p.grad is not None:
            p.grad = (p.grad * 100).tanh() / 100


def follow_the_norm(model):
    """It only reads the gradient, and changes a weight by what it read."""
    norm = nn.utils.get_total_norm(gradients_of(model))
    next(p for p in model.parameters() if p.requires_grad and p.dim() == 1).data.add_(norm / 1000)


def zero_in_place(model):
    model.zero_grad(set_to_none=False)


ACTS = {act.__name__: act for act in (clip, clamp_through_data, replace, follow_the_norm, zero_in_place)}


class BetweenMicroBatches(TrainerCallback):
    def __init__(self, act):
        self.act, self.calls = act, 0

    def on_substep_end(self, args, state, control, model, **_):
        self.calls += 1
        self.act(model)


class ClampingByHooks(TrainerCallback):
    """The hooks come as the first step begins, after its micro-batches have been fetched."""

    def __init__(self, where):
        self.where, self.nodes = where, []

    def on_step_begin(self, args, state, control, model, **_):
        def clamp(p):
            p.grad.clamp_(-0.01, 0.01)

        for p in model.parameters():
            if state.global_step or not p.requires_grad:
                continue
            if self.where == "before":
                p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            elif self.where == "after":
                p.register_post_accumulate_grad_hook(clamp)
            else:
                self.nodes.append(torch.autograd.graph.get_gradient_edge(p).node)
                self.nodes[-1].register_hook(lambda *_, p=p: clamp(p))


def acting_after_each_backward(base, act, first_step=0):
    class Meddling(base):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            if self.state.global_step >= first_step and not self.accelerator.sync_gradients:
                act(self.model)
            return loss

    return Meddling


def weighing_by_turn(base):
    class Weighing(base):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return self.calls * super().compute_loss(*args, **kwargs)

    return Weighing


def mean_over_the_micro_batch(trainer, model, inputs):
    """A loss for GRPO, in which a token's weight depends on which sequences are in its micro-batch."""
    ids, mask = (torch.cat((inputs[f"prompt_{x}"], inputs[f"completion_{x}"]), 1) for x in ("ids", "mask"))
    log_probs = trainer._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].shape[1])[0]
    weights = inputs["completion_mask"] * inputs["completion_ids"]
    return -(log_probs * inputs["advantages"][:, None] * weights).sum() / weights.sum()


class Experts(nn.Module):
    """Four experts, one for each token. `rule` says which tokens get their expert; `record` what it keeps of them."""

    def __init__(self, rule=None, record=None, width=64):
        super().__init__()
        self.router, self.rule, self.record = nn.Linear(width, 4), rule, record
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.register_buffer("loads", torch.zeros(4))
        self.register_buffer("table", torch.zeros(2, 4))
        self.bias = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.plain, self.log, self.total = torch.zeros(4), [], 0

    def _keep_record(self, loads):
        if self.record == "a buffer":
            self.loads += loads
        elif self.record == "a matrix":
            self.table[1] += loads
        elif self.record == "a frozen parameter":
            self.bias.data += loads
        elif self.record == "an attribute":
            self.plain += loads
        elif self.record == "a new buffer":
            self.loads = self.loads + loads
        elif self.record == "a list":
            self.log.append(loads)
        elif self.record == "a number":
            self.total += int(loads[0])

    def recorded(self):
        return torch.cat((self.loads, self.table[1], self.bias, self.plain, *self.log, torch.tensor([self.total])))

    def forward(self, x):
        score, expert = self.router(x).softmax(-1).max(-1)
        chosen = F.one_hot(expert, 4)
        self._keep_record(chosen.sum((0, 1)).float())
        chosen = chosen if self.rule is None else chosen * self.rule(chosen, score.detach())
        return sum(each(x) * (chosen[..., i] * score)[..., None] for i, each in enumerate(self.experts))


def first_come(capacity):
    """`capacity` is given the number of tokens."""
    return lambda chosen, _: chosen.flatten(0, 1).cumsum(0).view_as(chosen) <= capacity(chosen.shape[:2].numel())


def best_in_each_sequence(chosen, score):
    rank = (chosen * score[..., None]).argsort(dim=1, descending=True, stable=True).argsort(1)
    return rank < chosen.shape[1] // 4


CAPACITIES = {
    "a tight capacity": first_come(lambda count: count // 4),
    "a roomy capacity": first_come(lambda count: count * 0.45),
    "a fixed capacity": first_come(lambda _: 130),
    "a capacity by score": best_in_each_sequence,
    "the better half of the batch": lambda _, score: (score > score.median())[..., None],
}
RECORDS = "a buffer", "a matrix", "a frozen parameter", "an attribute", "a new buffer", "a list", "a number"


def token_before(x):
    return F.pad(x, (0, 0, 1, -1))


class Gated(nn.Module):
    """A module, and a branch that does nothing at first."""

    def __init__(self, inner, branch, start=0.0):
        super().__init__()
        self.inner, self.branch, self.start = inner, branch, start
        self.gate = nn.Parameter(torch.full((64,), start))

    def forward(self, x):
        return self.inner(x) + (self.gate - self.start) * self.branch(x)


class Scaled(nn.Module):
    """A module whose result is scaled by `factor(self, x)`."""

    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor, self.calls = inner, factor, 0

    def forward(self, x):
        return self.inner(x) * self.factor(self, x)


def warming_up(module, _):
    module.calls += 1
    return min(module.calls / 10, 1)


ODD_LAYERS = {
    **{name: lambda _, rule=rule: Experts(rule) for name, rule in CAPACITIES.items()},
    "a shut gate on the token before": lambda mlp: Gated(mlp, token_before),
    "a gate that is shut at one": lambda mlp: Gated(mlp, token_before, 1.0),
    "a shut gate on the position": lambda mlp: Gated(mlp, lambda x: torch.arange(x.shape[1])[:, None] / 50),
    "a shut gate on the batch's mean": lambda mlp: Gated(mlp, lambda x: x.detach().mean((0, 1))),
    "the batch's largest value": lambda mlp: Scaled(mlp, lambda _, x: 3 / x.detach().abs().amax()),
    "the number of rows": lambda mlp: Scaled(mlp, lambda _, x: 100 / x.shape[:2].numel()),
    "a warm-up by its calls": lambda mlp: Scaled(mlp, warming_up),
}


def with_odd_layer(model, make):
    """In the place of the second layer's MLP."""
    torch.manual_seed(4)
    layer = model.model.layers[1]
    name = "mlp" if hasattr(layer, "mlp") else "feed_forward"
    setattr(layer, name, make(getattr(layer, name)))
    return model
