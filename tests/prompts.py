"""Inputs for QuoKA's ops."""

import torch
import torch.nn.functional as F
from backends import device_of

RULES = ["pooled", "paper", "all"]
SMALL = {"budget": 24, "chunk": 16, "queries": 4, "dense_tail": 5, "rule": "pooled"}
OPTIONS = {"budget": 20, "chunk": 16, "queries": 4, "window": 3, "dense_tail": 4, "rule": "pooled"}
MIXED = [(50, 50), (1, 77), (0, 9), (35, 120), (1, 1), (3, 60), (0, 0)]  # new tokens, and all tokens


def under(rule, options):
    return options | {"rule": rule} | ({"queries": None} if rule == "all" else {})


def qkv(new=70, keys=None, heads=4, kv_heads=2, dim=16, batch=1, backend="cpu", dtype=torch.float32, value_dim=None):
    shapes = (heads, new, dim), (kv_heads, keys or new, dim), (kv_heads, keys or new, value_dim or dim)
    return [torch.randn(batch, *shape).to(device_of(backend), dtype) for shape in shapes]


def dense(q, k, v):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def batch(lengths=MIXED, page=16, device="cpu"):
    """Blocks in random order, NaN wherever no token is, and nonsense in the table's unused entries."""
    sequences = [(torch.randn(new, 4, 16), *torch.randn(2, keys, 2, 16)) for new, keys in lengths]
    width = 130 // page + 1
    table = torch.randperm(len(lengths) * width).view(-1, width)
    caches = torch.full((2, table.numel() * page, 2, 16), float("nan"))
    for row, (_, k, v) in zip(table, sequences, strict=True):
        position = torch.arange(len(k))
        caches[:, row[position // page] * page + position % page] = torch.stack((k, v))
        row[-(-len(k) // page) :] = -(10**6)
    new, keys = torch.tensor(lengths).T
    starts = torch.cat((new.new_zeros(1), new.cumsum(0)))
    arguments = torch.cat([q for q, _, _ in sequences]), *caches.unflatten(1, (-1, page)), table.int(), starts, keys
    return [x.to(device) for x in arguments], sequences
