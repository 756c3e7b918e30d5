"""Runs a case on several ranks that are threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch

from cases import TOKEN_INPUTS, actual
from deltarelay import _native
from deltarelay._context import context_over

METHODS = {
    "allgather": {"method": "allgather"},
    "p2p": {"method": "p2p"},
    "grouped": {"method": "grouped_allgather_p2p", "allgather_group_size": 3},
    "recursive_doubling": {"method": "recursive_doubling"},
}


BY_TOKEN = {"output", "row_max", "row_sum", "dx", "dresidual", *(f"d{name}" for name in TOKEN_INPUTS)}


def on_threads(ranks, work):
    """Returns `work(communicator)` of each rank."""

    def run(communicator):
        # Autograd has one thread for each GPU, where one rank's backward would block the others.
        with torch.autograd.set_multithreading_enabled(False):
            return work(communicator)

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, each) for each in _native.thread_communicators(ranks, 30)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: "thread communicator" in str(error))  # The cause, not those who waited.
    return [future.result() for future in futures]


def on_contexts(ranks, boundaries, work, **options):
    return on_threads(ranks, lambda each: work(context_over(each, torch.tensor(boundaries), **options)))


class LateTransport:
    """Reads and writes messages only when an exchange is finished, and until then fills their destinations with NaN."""

    def __init__(self, rank, size, queues):
        self.rank, self.size, self.queues = rank, size, queues

    def all_gather(self, gathered, contribution):
        peers = range(self.size)
        self.exchange([(peer, contribution) for peer in peers], list(enumerate(gathered.view(self.size, -1))))()

    def exchange(self, sends, receives):
        before = [tensor.clone() for _, tensor in sends]
        for _, tensor in receives:
            tensor.fill_(255)

        def finish():
            for (peer, tensor), copy in zip(sends, before, strict=True):
                assert torch.equal(tensor, copy), "a message changed while it was under way"
                self.queues[self.rank][peer].put(copy)
            for peer, tensor in receives:
                tensor.copy_(self.queues[peer][self.rank].get(timeout=30))

        return finish


def late_communicators(ranks, _timeout):
    """Stands in for `thread_communicators`."""
    queues = [[SimpleQueue() for _ in range(ranks)] for _ in range(ranks)]
    return [_native.transport_communicator(LateTransport(rank, ranks, queues)) for rank in range(ranks)]


def joined(results):
    """Tokens are concatenated, and everything else is summed over the ranks."""
    parts = {name: [result[name] for result in results] for name in results[0]}
    return {name: torch.cat(each, 1) if name in BY_TOKEN else sum(each) for name, each in parts.items()}


def split(case, ranks, **options):
    boundaries = torch.tensor(case.boundaries)
    return on_threads(ranks, lambda communicator: actual(case, context_over(communicator, boundaries, **options)))


def whole(compute, case, ranks, **options):
    """`compute(case, context)` of all ranks together, in any layout."""

    def work(communicator):
        context = context_over(communicator, torch.tensor(case.boundaries), **options)
        return {name: context.gather(x) if name in BY_TOKEN else x for name, x in compute(case, context).items()}

    results = on_threads(ranks, work)
    return {name: x if name in BY_TOKEN else sum(each[name] for each in results) for name, x in results[0].items()}
