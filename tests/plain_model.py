"""A language model in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    keep = None  # set on the oracle

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)
        self.mlp, self.dropout = (
            nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32), nn.Dropout(0.1)),
            dropout,
        )

    def forward(self, x, phases, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (8, 8)).transpose(1, 2).split((4, 2, 2), 1)
        phases = torch.arange(x.shape[1])[:, None] if phases is None else phases
        q, k = (y * phases.cos() + y.flip(-1) * phases.sin() for y in (q, k))
        if self.keep is not None:
            k, v = (torch.where(self.keep[:, None, :, None], y, y.detach()) for y in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, mask, self.dropout, is_causal=mask is None, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, phases=(24, 8), mask=None, dropout=0.0):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(97, 32), nn.ModuleList(Block(dropout) for _ in range(2))
        self.phases, self.mask = phases and torch.randn(phases), mask

    def forward(self, ids, targets=None):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, self.phases, self.mask)
        logits = x @ self.embed.weight.T / 8
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())
