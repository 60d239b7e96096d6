"""How a pass would run if it were cut: its segments, and what is done for each."""

import enum
from typing import NamedTuple

from centrifuge._training.cuts.inputs import Inputs
from centrifuge._training.cuts.proof import Proof
from centrifuge._training.cuts.schedule import Segment
from centrifuge._training.prefixes.sharing import CacheTurn


class Job(enum.Enum):
    COMPUTE = enum.auto()  # it is computed as usual, and carries any gradient that is pending on it
    FILL = enum.auto()  # it is computed with no backward and held, and then read
    READ = enum.auto()  # an earlier micro-batch has computed it


class Kind(NamedTuple):
    """Of a call. Ranks that share a model's weights must make as many of each kind, in the order of `KINDS`."""

    job: Job
    has_images: bool


KINDS = [Kind(job, has_images) for job in (Job.FILL, Job.COMPUTE) for has_images in (True, False)]


class Cuts(NamedTuple):
    inputs: Inputs
    proof: Proof
    jobs: dict[Segment, Job]  # parents first
    turn: CacheTurn | None = None  # if some are nodes
    returns_cache: bool = False  # that of the last segment, which has every sequence

    def of_kind(self, kind: Kind) -> list[Segment]:
        return [x for x, job in self.jobs.items() if Kind(job, self.inputs.has_images(x)) == kind]


class Offer(NamedTuple):
    """With neither cuts nor idle calls, the pass is not cut."""

    cuts: Cuts | None = None
    idle_calls: dict[Kind, int] | None = None  # that this rank makes for nothing, as other ranks are cut
    obstacle: str | None = None  # to cuts that would have paid

    @property
    def is_cut(self) -> bool:
        return self.cuts is not None or self.idle_calls is not None
