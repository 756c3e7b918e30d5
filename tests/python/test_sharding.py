"""`shard` and `gather` cost the same for any number of documents."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ranks import on_contexts

TOKENS = 640


def operations(function):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function()
    events = [event for event in profiler.events() if event.name.startswith("aten::")]
    return sum(event.cpu_parent not in events for event in events)


@pytest.mark.parametrize("layout", ["per_document", "zigzag"])
def test_the_operations_of_a_backward_do_not_grow_with_the_documents(device, layout):
    def work(context):
        x = torch.rand(1, TOKENS, 2, device=device, requires_grad=True)
        return x, context.gather(context.shard(x))

    counts = []
    for documents in (2, 160):
        boundaries = list(range(0, TOKENS + 1, TOKENS // documents))
        (x, whole), _ = on_contexts(2, boundaries, work, layout=layout)
        incoming = torch.ones_like(whole)
        counts.append(operations(lambda: torch.autograd.grad(whole, x, incoming)))  # noqa: B023
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.bool, torch.complex64])
def test_any_type_is_sharded(device, dtype):
    tokens = (torch.arange(8, device=device) % 3).to(dtype)
    shards = on_contexts(2, [0, 8], lambda context: context.shard(tokens, 0).tolist(), layout="zigzag")
    assert shards == [tokens.tolist()[:2] + tokens.tolist()[6:], tokens.tolist()[2:6]]
