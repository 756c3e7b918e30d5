"""A small call of every public function that takes tensors, with those tensors by name."""

from functools import partial

import torch

import deltarelay
from deltarelay import _native
from deltarelay._context import context_over

BOUNDARIES = [0, 2, 6]
_SHAPES = {
    **dict.fromkeys(("q", "k", "v", "grad_output", "gate", "local"), (1, 6, 2, 4)),
    **dict.fromkeys(("g", "beta"), (1, 6, 2)),
    **dict.fromkeys(("initial_state", "final_state"), (2, 2, 4, 4)),
    **dict.fromkeys(("x", "qkv"), (1, 6, 24)),
    **dict.fromkeys(("weight", "conv_weight"), (24, 3)),
    **dict.fromkeys(("cache", "initial_conv_state"), (2, 24, 3)),
    "norm_weight": (4,),
    "A_log": (2,),
    "logits": (6, 5),
}
_RECURRENCE = "q k v g beta initial_state cu_seqlens"
_ROWS = dict.fromkeys(("q", "k", "v", "output"), (6, 2, 4)) | dict.fromkeys(("row_max", "row_sum"), (6, 2))
_LATENT = {"q": (6, 2, 4), "latent": (6, 4), "weight": (14, 3)}
_SPARSE = _ROWS | {"index_q": (6, 2, 4), "index_k": (6, 4), "weights": (6, 2)}
_OWN_SHAPES = {"attention": _ROWS, "latent": _LATENT, "merge": _ROWS, "norm": {"x": (1, 6, 2, 4), "weight": (4,)}}
_OWN_SHAPES |= {"sparse": _SPARSE, "indexer_loss": _SPARSE, "selection": _SPARSE | {"k": (6, 4)}}
_INTEGERS = {"cu_seqlens": BOUNDARIES, "state_indices": [1, 0], "targets": [0, 1, 2, 3, 4, -1]}
_INTEGERS["indices"] = [[0, -1], [0, 1]] * 3


def _merge(**part):
    return deltarelay.merge_attention([tuple(part.values())] * 2)


def _under_a_context(function, cp_context=None, **tensors):
    if cp_context is None:
        with torch.utils._python_dispatch._disable_current_modes():
            cp_context = context_over(_native.thread_communicators(1, 30)[0], torch.tensor(BOUNDARIES))
    return function(cp_context, **tensors)


def _latent(context, **tensors):
    return deltarelay.latent_attention(**tensors, causal=True, cp_context=context)


_WITH_STATE = {"output_final_state": True}
_ENTRIES = {
    "training": (partial(deltarelay.chunk_gated_delta_rule, **_WITH_STATE), _RECURRENCE),
    "convolution": (partial(deltarelay.causal_conv1d, **_WITH_STATE), "x weight cu_seqlens"),
    "mixer": (partial(deltarelay.delta_mixer, **_WITH_STATE), "qkv g beta gate conv_weight norm_weight A_log"),
    "attention": (partial(deltarelay.varlen_attention, causal=True), "q k v"),
    "latent": (partial(_under_a_context, _latent), "q latent weight"),
    "sparse": (deltarelay.sparse_attention, "q k v indices"),
    "indexer_loss": (deltarelay.indexer_loss, "index_q index_k weights q k row_max row_sum"),
    "norm": (deltarelay.gated_rms_norm, "x gate weight"),
    "logprobs": (deltarelay.target_logprobs, "logits targets"),
    "shard": (partial(_under_a_context, deltarelay.Context.shard), "x"),
    "gather": (partial(_under_a_context, deltarelay.Context.gather), "local"),
    # The others have no gradient.
    "share_states": (partial(_under_a_context, deltarelay.Context.share_states), "final_state"),
    "decoding": (partial(deltarelay.fused_recurrent_gated_delta_rule, **_WITH_STATE), _RECURRENCE),
    "prefill": (partial(deltarelay.chunk_gated_delta_rule, **_WITH_STATE), f"{_RECURRENCE} state_indices"),
    "update": (deltarelay.causal_conv1d_update, "x cache weight cu_seqlens"),
    "step": (
        deltarelay.delta_mixer_step,
        "qkv g beta gate conv_weight norm_weight A_log initial_state initial_conv_state cu_seqlens state_indices",
    ),
    "summary": (deltarelay.state_summary, "k v g beta cu_seqlens"),
    "gradient_summary": (deltarelay.state_gradient_summary, "q k g beta grad_output"),
    "transitions": (partial(deltarelay.chunk_transitions, chunk_size=4), "k g beta"),
    "selection": (partial(deltarelay.select_keys, budget=2, return_stats=True), "q k weights"),
    "merge": (_merge, "output row_max row_sum"),
}
ENTRIES = list(_ENTRIES)
DIFFERENTIABLE = ENTRIES[: ENTRIES.index("share_states")]


def make_tensors(entry, device="cpu"):
    generator, shapes = torch.Generator().manual_seed(0), _SHAPES | _OWN_SHAPES.get(entry, {})

    def make(name):
        if name in _INTEGERS:
            return torch.tensor(_INTEGERS[name], dtype=torch.int32 if name == "indices" else torch.int64)
        return torch.rand(shapes[name], generator=generator) * (-0.1 if name == "g" else 1)

    return {name: make(name).to(device) for name in _ENTRIES[entry][1].split()}


def forward(entry, tensors, **options):
    results = _ENTRIES[entry][0](**tensors, **options)
    return [results] if isinstance(results, torch.Tensor) else list(results)


def leaves_of(entry, tensors):
    learned = list(tensors.values())[: 3 if entry == "indexer_loss" else None]
    return [x.requires_grad_() for x in learned if entry in DIFFERENTIABLE and x.is_floating_point()]


def results_and_gradients(entry, tensors, incoming=lambda x: x, **options):
    """Each result is also its own gradient, after `incoming`."""
    leaves, results = leaves_of(entry, tensors), forward(entry, tensors, **options)
    gradients = torch.autograd.grad(results, leaves, [incoming(x.detach()) for x in results]) if leaves else ()
    return [*results, *gradients]


def assert_equal(got, want):
    assert all(torch.equal(*pair) for pair in zip(got, want, strict=True))
