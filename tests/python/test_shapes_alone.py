"""Meta and fake tensors give the shapes of results, of gradients and of what is saved, and send nothing."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from entries import BOUNDARIES, ENTRIES, forward, make_tensors, results_and_gradients
from ranks import on_contexts

BY_ROW = ["attention", "selection", "sparse", "indexer_loss"]
kinds = pytest.mark.parametrize("kind", ["meta", "fake", "fake, outside its mode"])


def described(entry, tensors, kind=None, **options):
    mode, buffers = FakeTensorMode(), []
    if kind is not None:
        tensors = {name: x.to("meta") if kind == "meta" else mode.from_tensor(x) for name, x in tensors.items()}

    def pack(x):
        buffers.extend(x.shape if x.dtype == torch.uint8 else ())
        return x

    with mode if kind == "fake" else nullcontext(), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        return [(x.shape, x.dtype) for x in results_and_gradients(entry, tensors, **options)], buffers


@kinds
@pytest.mark.parametrize("entry", ENTRIES)
def test_alone(device, entry, kind):
    want = described(entry, make_tensors(entry, "cpu" if kind == "meta" else device))
    assert described(entry, make_tensors(entry, device), kind) == want


@pytest.mark.usefixtures("compiler_on_threads")
@pytest.mark.parametrize("options", [{"shard_sizes": [6, 0]}, {"layout": "zigzag", "ulysses_degree": 2}], ids=str)
@pytest.mark.parametrize("entry", ["training", "convolution", "mixer", *BY_ROW, "shard", "gather", "share_states"])
def test_under_a_context(device, entry, options):
    def tensors_of(context, device):
        dim, tensors = 0 if entry in BY_ROW else 1, make_tensors(entry, device)
        tensors.pop("cu_seqlens", None)
        by_token = [] if entry == "shard" else [name for name, x in tensors.items() if x.shape[dim:][:1] == (6,)]
        return tensors | {name: context.shard(tensors[name], dim) for name in by_token}

    def work(context):
        return context, {on: described(entry, tensors_of(context, on), cp_context=context) for on in ("cpu", device)}

    for context, want in on_contexts(2, BOUNDARIES, work, check_calls=True, **options):  # Now no other rank answers.
        assert described(entry, tensors_of(context, device), "meta", cp_context=context) == want["cpu"]
        assert described(entry, tensors_of(context, device), "fake", cp_context=context) == want[device]


@kinds
def test_there_are_no_values_to_check(kind):
    got = described("training", make_tensors("training"), kind, check_values=True)
    assert got == described("training", make_tensors("training"))


def test_meta_tensors_do_not_mix_with_others():
    tensors = make_tensors("training")
    with pytest.raises(ValueError, match=r"k must be a dense tensor on cpu or cuda, got torch\.strided on meta"):
        forward("training", tensors | {"k": tensors["k"].to("meta")})
