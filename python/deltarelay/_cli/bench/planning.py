"""`deltarelay bench --planning`: how long one rank of many takes to build a context."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch

from ... import _native
from ..._context import context_over
from ..options import methods
from .implementations import LocalCopy
from .timing import Timer

RANKS = 1024
_TOKENS = 2**24

HEADER = """\
| ranks | documents | method                |    time |
| ----- | --------- | --------------------- | ------- |"""


@dataclass
class Row:
    documents: int
    method: str
    planning_ms: float

    def line(self) -> str:
        return f"| {RANKS:5} | {self.documents:9} | {self.method:21} | {self.planning_ms:7.3f} |"


class _Agreeing(LocalCopy):
    """Copies in small blocks, since one large copy would wake PyTorch's threads, and the time would be theirs."""

    def all_gather(self, gathered: torch.Tensor, contribution: torch.Tensor) -> None:
        for rows in gathered.view(self.size, -1).split(128):
            rows.copy_(contribution)


def rows(timer: Timer) -> list[Row]:
    """The last rank has the most to fold."""
    communicator = _native.transport_communicator(_Agreeing(RANKS - 1, RANKS))
    result = []
    for documents in (1, 10_000):
        cuts = torch.randint(_TOKENS, (documents - 1,), generator=torch.Generator().manual_seed(0)).sort().values
        cu_seqlens = torch.tensor([0, *cuts.tolist(), _TOKENS])
        for name, options in ({"auto": {"method": "auto"}} | methods("contiguous", 8)).items():
            result.append(Row(documents, name, timer.wall(partial(context_over, communicator, cu_seqlens, **options))))
    return result
