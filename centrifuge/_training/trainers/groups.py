"""TRL shuffles a generation's completions over its micro-batches. This puts those of one prompt together again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.prefixes import media

Batch = dict[str, Any]
_IMAGES = "images"
_BY_PROMPT = "prompt_ids", "prompt_mask"
_BY_COMPLETION = "completion_ids", "completion_mask", "tool_mask", "logps"


def regrouped(batches: list[Batch], multiple: int) -> list[Batch]:
    """Left as they are if they hold anything but text and a list of each row's images.

    So are those in which only some rows have images, as a sharded tower must be called as often on each rank.
    """
    images = [own for batch in batches for own in batch.get(_IMAGES, ())]
    if not all(images) or not all(isinstance(x, Tensor) or name == _IMAGES for b in batches for name, x in b.items()):
        return batches
    rows = {name: x for name, x in batches[0].items() if name != _IMAGES and x.dim()}
    trimmed = {name for name, x in rows.items() if x.dim() == 2 and name.endswith(_BY_COMPLETION)}
    if any(x.dim() > 1 and name not in (*trimmed, *_BY_PROMPT) for name, x in rows.items()):
        return batches
    longest = max(batch["completion_ids"].shape[1] for batch in batches)
    for name in rows:
        parts = [batch[name] for batch in batches]
        rows[name] = torch.cat([F.pad(x, (0, longest - x.shape[1])) if name in trimmed else x for x in parts])
    columns = [rows[name].long() for name in _BY_PROMPT]
    if images:
        columns.append(columns[0].new_tensor([media.digest(own) for own in images])[:, None])
    prompts = torch.cat(columns, 1).unique(dim=0, return_inverse=True)[1]
    found = []
    for batch, index in zip(batches, prompts.argsort(stable=True).chunk(len(batches)), strict=True):
        used = int((rows["completion_mask"][index].any(0) * torch.arange(1, longest + 1, device=index.device)).max())
        length = -(-max(used, 1) // multiple) * multiple
        found.append(batch | {name: x[index, :length] if name in trimmed else x[index] for name, x in rows.items()})
        if images:
            found[-1][_IMAGES] = [images[row] for row in index.tolist()]
    return found
