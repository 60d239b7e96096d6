"""Faulty hardware, in a module's `forward`."""

import torch

WORDS = {2: torch.int16, 4: torch.int32}


class Flip:
    """Flips one bit of the module's output, in the call that `countdown` counts to. It is an op, so it compiles."""

    flips = {}  # noqa: RUF012

    def __init__(self, module):
        self.countdown, self.place, self.bit, self.calls = None, 0, 22, 0
        self.flips[key := len(self.flips)] = self
        stock = module.forward
        module.forward = lambda *args, **kwargs: _through(stock(*args, **kwargs), key)


@torch.library.custom_op("faults::through", mutates_args=())
def _through(x: torch.Tensor, key: int) -> torch.Tensor:
    flip, x = Flip.flips[key], x.clone(memory_format=torch.contiguous_format)
    flip.calls, flip.countdown = flip.calls + 1, flip.countdown and flip.countdown - 1
    if flip.countdown == 0:
        flip.countdown, words = None, x.view(WORDS[x.element_size()]).view(-1)
        words[flip.place % len(words)] ^= torch.tensor(1 << flip.bit).to(words.dtype)
    return x


_through.register_fake(lambda x, key: torch.empty_like(x, memory_format=torch.contiguous_format))
_through.register_autograd(lambda ctx, gradient: (gradient, None))
