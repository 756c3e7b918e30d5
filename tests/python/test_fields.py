"""The compiled module reads every field of the package's named tuples, and by its name."""

from collections import namedtuple

import pytest
import torch

from deltarelay import _attention, _convolution, _logprobs, _native, _norm
from deltarelay._delta_rule import arguments
from deltarelay._mixer import arguments as mixer
from deltarelay._slots import Slots
from deltarelay._sparse import attention, loss, selection

X, POOL, SLOTS = torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1, 1), Slots(state_indices=torch.tensor([0]))
CALLS = {
    "delta_rule": (
        lambda tensors, options, slots: _native.prefill(tensors, options, None, slots),
        arguments.Tensors(X, X, X, -X[0], X[0], POOL),
        arguments.Options(kda=False),
        SLOTS,
    ),
    "convolution": (
        lambda tensors, options, slots: _native.convolution_prefill(tensors, options, None, slots),
        _convolution.Tensors(X[0], X[0, 0], None, None, POOL[0], None, None),
        _convolution.Options(silu=True),
        SLOTS,
    ),
    "attention": (
        lambda *structs: _native.attention_forward(*structs, None),
        _attention.Tensors(X[0], X[0], X[0], None, None, None),
        _attention.Options(causal=True, window_left=None, window_right=None, bottom_right=True, scale=None),
    ),
    "selection": (
        lambda *structs: _native.select_keys(*structs, None),
        selection.Tensors(X[0], X[0, 0], None, None),
        selection.Options(budget=1, group_size=1, include_tail=True, scale=None, return_stats=False),
    ),
    "sparse": (
        lambda *structs: _native.sparse_attention_forward(*structs, None),
        attention.Tensors(X[0], X[0], X[0], POOL[0, 0].int(), None),
        attention.Options(group_size=1, scale=None),
    ),
    "indexer_loss": (
        lambda *structs: _native.indexer_loss_forward(*structs, None),
        loss.Tensors(X[0], X[0, 0], None, X[0], X[0], X[0, 0], X[0, 0], None, None),
        loss.Options(group_size=1, index_scale=None, scale=None),
    ),
    "mixer": (
        lambda *structs: _native.mixer_forward(*structs, None, False, False),
        mixer.Tensors(torch.ones(1, 1, 3), X[0], X[0], X, torch.ones(3, 1)),
        mixer.Options(key_heads=1, recompute=True),
    ),
    "norm": (_native.norm_forward, _norm.Tensors(X, X, X[0, 0, 0]), _norm.Options(eps=1, silu=True)),
    "logprobs": (_native.logprobs_forward, _logprobs.Tensors(X[0, 0], torch.tensor([0]))),
}


def reversed_fields(struct):
    return namedtuple("Reversed", struct._fields[::-1])(*struct[::-1])


@pytest.mark.parametrize("op", CALLS)
def test_a_bad_value_in_any_field_is_named_wherever_the_field_stands(op):
    call, *structs = CALLS[op]
    for spoiled in structs:
        for name in spoiled._fields:
            given = [struct._replace(**{name: "bad"}) if struct is spoiled else struct for struct in structs]
            with pytest.raises(TypeError, match=f": {name} must be .*, got str"):
                call(*map(reversed_fields, given))
