"""What the property tests draw: calls, their strides, and ways to split them over ranks."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from hypothesis import strategies as st

from calls import make_call
from cases import DTYPES, fuse_beta, fuse_gate, fuse_norm, v_first

ANY_TYPE = st.sampled_from(list(DTYPES.values()))
LENGTHS = st.sampled_from([0, 1, 2, 15, 16, 17, 63, 64, 65]) | st.integers(0, 40)
BOUNDS = st.none() | st.integers(-8, 70)


def head_sizes(dtype):
    """A third are what Hopper's kernels take. The norm of a very small 16-bit state would be mostly chance."""
    size = st.integers(1 if dtype == "float32" else 8, 40)
    large = st.sampled_from([64, 96, 129, 192, 256])
    return st.just((128, 128)) | st.tuples(size, size) | st.tuples(size, large).flatmap(st.permutations).map(tuple)


@st.composite
def band_options(draw):
    return {
        "causal": draw(st.booleans()),
        "window": draw(st.tuples(BOUNDS, BOUNDS)),
        "bottom_right": draw(st.booleans()),
    }


@st.composite
def fusions(draw, key_dim, states):
    choices = [
        [fuse_norm] if key_dim > 1 else [],  # The gradient of a normalised scalar is rounding alone.
        [fuse_beta, partial(fuse_beta, allow_neg_eigval=True)],
        [fuse_gate, partial(fuse_gate, bias=False), partial(fuse_gate, lower_bound=-5.0)],
        [v_first] if states else [],
    ]
    return [change for each in choices if (change := draw(st.sampled_from([None, *each])))]


@st.composite
def calls(draw, device, op, documents=(1, 4), head_multiple=1, padded=True, states=None):
    """One document has at least 17 tokens, so that the norms have terms enough."""
    mixer, phase = op.split("-")
    lengths = draw(st.lists(LENGTHS, min_size=documents[0] - 1, max_size=documents[1] - 1))
    lengths.insert(draw(st.integers(0, len(lengths))), draw(st.integers(17, 135)))
    dtype = draw(st.sampled_from(list(DTYPES)))
    sizes = draw(head_sizes(dtype))
    small = sizes[0] * sizes[1] < 128 * 128  # The oracle's time goes by the size of the states.
    key_heads = head_multiple * draw(st.integers(1, 3 if small else 1))
    heads = key_heads, key_heads * draw(st.integers(1, 3 if small else 2))
    states = draw(st.booleans()) if states is None else states
    others, options = {}, {}
    if mixer == "attention":
        others = draw(band_options())
    elif mixer == "convolution":
        others["width"] = draw(st.integers(1, 4) | st.integers(5, 20))
    else:
        others["regime"] = draw(st.sampled_from(["persistent", "mixed", "typical", "steep", "aligned"]))
        if phase in ("training", "decoding", "prefill"):
            others["changes"] = draw(fusions(sizes[0], states))
        if phase in ("training", "prefill", "summaries"):
            options["allow_fade"] = draw(st.booleans())
    if phase == "transitions":
        options["chunk_size"] = draw(st.integers(5, 100))
    elif mixer != "convolution":
        options["scale"] = draw(st.sampled_from([None, 0.05, 0.2]))
    padding = draw(st.sampled_from([0, 3, 70])) if padded else 0
    call = make_call(device, op, lengths, heads, sizes, dtype, states, padding, **others)
    call = replace(call, options=call.options | options)
    return call.with_tensors(lambda name, x: x.to(draw(ANY_TYPE)) if name in ("g", "beta", "weight", "bias") else x)


@st.composite
def views_of(draw, x):
    """The same values, with the dimensions in any order in memory, any alignment, and NaN in the gaps."""
    order = draw(st.just(range(x.dim())) | st.permutations(range(x.dim())))
    gaps = st.sampled_from([0, 8, 1])
    strides, stride = [0] * x.dim(), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim], stride = stride, stride * x.shape[dim] + draw(gaps)
    return x.new_full([stride + 16], torch.nan).as_strided(x.shape, strides, draw(gaps)).copy_(x)


@st.composite
def splits(draw):
    """The number of ranks, and the options of a context that do not depend on the tokens."""
    degree, groups = draw(st.sampled_from([1, 1, 2])), draw(st.integers(1, 5))
    layout = draw(st.sampled_from(["contiguous", "per_document", "zigzag", "zigzag_row"]))
    methods = ["auto", "allgather", "p2p", "grouped_allgather_p2p", "recursive_doubling"]
    method = draw(st.sampled_from(methods[:3] if layout.startswith("zigzag") else methods))
    return degree * groups, {
        "layout": layout,
        "method": method,
        "allgather_group_size": draw(st.integers(1, 4)) if method.startswith("grouped") else 1,
        "ulysses_degree": degree,
        "attention_method": draw(st.sampled_from(["auto", "allgather", "ring"])),
    }


@st.composite
def split_calls(draw, device, op, **others):
    """A call, the number of ranks, and all the options of a context."""
    ranks, options = draw(splits())
    uneven = options["layout"] == "contiguous" and draw(st.booleans())
    call = draw(calls(device, op, head_multiple=options["ulysses_degree"], padded=uneven, **others))
    if uneven:
        tokens = call.values.shape[1]
        cut = st.integers(0, tokens) | st.sampled_from(call.boundaries)
        cuts = sorted(draw(st.lists(cut, min_size=ranks - 1, max_size=ranks - 1)))
        options["shard_sizes"] = [end - begin for begin, end in pairwise([0, *cuts, tokens])]
    elif options["layout"] == "per_document" and options["ulysses_degree"] == 1:
        options["num_decodes"] = draw(st.integers(0, len(call.boundaries) - 1))
    return call, ranks, options
