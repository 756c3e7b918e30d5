"""Calls of FLA's functions and modules. Each runs on FLA's own kernels and on ours."""

from functools import partial
from pkgutil import resolve_name

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fla_models import with_slow_decay

HOMES = {
    "FusedRMSNormGated": "fla.modules",
    "ShortConvolution": "fla.modules",
    "build_cp_context": "fla.ops.cp",
    "causal_conv1d": "fla.modules.causal_conv1d",
    "causal_conv1d_update": "fla.modules.causal_conv1d",
    "chunk_gated_delta_rule": "fla.ops.gated_delta_rule",
    "chunk_kda": "fla.ops.kda",
    "fused_gdn_gate": "fla.ops.gated_delta_rule",
    "fused_kda_gate": "fla.ops.kda",
    "fused_recurrent_gated_delta_rule": "fla.ops.gated_delta_rule",
    "fused_recurrent_kda": "fla.ops.kda",
    "l2norm": "fla.modules.norm.l2norm",
    "rms_norm_gated": "fla.modules.norm.fused_norm_gate",
}
_OTHERS = {"GatedDeltaNet": "fla.layers", "KimiDeltaAttention": "fla.layers", "RMSNorm": "fla.modules"}
# They are taken before any switch, as a framework takes them.
THEIRS = {name: resolve_name(f"{home}:{name}") for name, home in (HOMES | _OTHERS).items()}

randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
q, k, v, raw = randn(1, 9, 1, 16), randn(1, 9, 1, 16), randn(1, 9, 2, 16), randn(1, 9, 2, 16) - 2
g, beta, state = -0.1 * raw.sigmoid(), randn(1, 9, 2).sigmoid(), randn(2, 2, 16, 16)
x, other, weight, bias, window = randn(1, 9, 32), randn(1, 9, 32), randn(32, 4), randn(32), randn(2, 32, 4)
a_log, cu_seqlens = randn(2) - 1, torch.tensor([0, 7, 9], dtype=torch.int32)
mask = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 1, 1]])
GDN, KDA, RAW_GDN, RAW_KDA = ((q, k, v, each, beta) for each in (g[..., 0], g, raw[..., 0], raw))
UNIT, STATES = {"use_qk_l2norm_in_kernel": True}, {"initial_state": state, "output_final_state": True}
PACKED = UNIT | STATES | {"cu_seqlens": cu_seqlens}
GATE = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
LAYER = {"hidden_size": 32, "head_dim": 16, "num_heads": 1, "conv_bias": True, "allow_neg_eigval": True}


def call(name, *arguments, grad=True, built_with=None, **keywords):
    return name, built_with, grad, (arguments, keywords)


CALLS = {
    "gdn by position": call(
        "chunk_gated_delta_rule",
        *GDN,
        *(0.3, state, True, True, False, False, True, cu_seqlens, cu_seqlens.clone(), torch.tensor([[0, 0], [1, 0]])),
    ),
    "gdn as ms-swift calls it": call(
        "chunk_gated_delta_rule",
        *GDN[:3],
        g=GDN[3],
        beta=beta,
        **PACKED | {"initial_state": None, "output_final_state": False},
    ),
    "gdn ignores a bound": call("chunk_gated_delta_rule", *RAW_GDN, **UNIT, **GATE, A_log=a_log, lower_bound=-1.0),
    "gdn ignores an unused gate": call("chunk_gated_delta_rule", *GDN, **UNIT, A_log=a_log, dt_bias=a_log, grad=False),
    "gdn from a narrow state, for a graph": call(
        "chunk_gated_delta_rule",
        *GDN,
        **PACKED | {"initial_state": state.half()},
        use_graph=True,
        max_num_seqs=2,
        grad=False,
    ),
    "kda without A_log": call("chunk_kda", *RAW_KDA, **UNIT, **GATE, dt_bias=bias),
    "kda with a bound and Kimi's A_log": call(
        "chunk_kda", *RAW_KDA, **UNIT, **GATE, A_log=a_log.view(1, 1, 2, 1), lower_bound=-0.5, grad=False
    ),
    "kda with the old name": call("chunk_kda", *KDA, **PACKED, transpose_state_layout=True, grad=False),
    "recurrent gdn": call("fused_recurrent_gated_delta_rule", q, k, v, gk=g, **PACKED, grad=False),
    "recurrent gdn with its gate": call(
        "fused_recurrent_gated_delta_rule", *RAW_GDN[:4], beta=beta, **PACKED, **GATE, A_log=a_log, grad=False
    ),
    "recurrent kda": call("fused_recurrent_kda", *RAW_KDA, None, bias, **PACKED, **GATE, grad=False),
    "recurrent kda ignores an unused gate": call("fused_recurrent_kda", *KDA, a_log, bias, **PACKED, grad=False),
    "convolution": call("causal_conv1d", x, weight, bias, other, window, True, "swish", "triton", cu_seqlens),
    "convolution as ms-swift calls it": call(
        "causal_conv1d", x=x, weight=weight, bias=None, activation="silu", cu_seqlens=cu_seqlens
    ),
    "convolution of heads": call("causal_conv1d", v, weight, residual=raw),
    "convolution's narrow state": call("causal_conv1d", x.half(), weight, output_final_state=True, grad=False),
    "update": call("causal_conv1d_update", x[:, :2], window, other[:, :2], weight, bias, "silu", grad=False),
    "update of heads": call("causal_conv1d_update", v[0, :2, None], window, weight=weight, grad=False),
    "module with a mask": call(
        "ShortConvolution", x.view(3, 3, 32), mask=mask, output_final_state=True, built_with=(32, 4, True), grad=False
    ),
    "module in training": call("ShortConvolution", x[0, :2, None], None, None, window, True, built_with=(32, 4)),
    **{
        f"module on {each}": call(
            "ShortConvolution", x[:, :2], None, None, window, True, torch.tensor(each), built_with=(32, 4), grad=False
        )
        for each in ([0, 1, 2], [0, 0, 2])
    },
    "module's first step": call("ShortConvolution", x[:, :1], output_final_state=True, built_with=(32, 3), grad=False),
    "gdn gate": call("fused_gdn_gate", raw[..., 0], a_log, bias[:2]),
    "kda gate of Kimi's code": call("fused_kda_gate", raw, a_log.view(1, 1, 2, 1), dt_bias=bias),
    "kda gate with a bound": call("fused_kda_gate", raw, a_log, bias, -5.0),
    "kda gate alone": call("fused_kda_gate", raw, output_dtype=torch.float16, grad=False),
    "l2norm": call("l2norm", v, 0.5),
    "l2norm to float32": call("l2norm", v.half(), output_dtype=torch.float32, grad=False),
    "gated norm": call("rms_norm_gated", x, other[0], bias, weight[:, 0], "sigmoid", raw.flatten(2), True, eps=0.5),
    "gated norm of two types": call("rms_norm_gated", x, other.half(), None, None, prenorm=True, grad=False),
    "gated norm to a wide residual": call(
        "FusedRMSNormGated", x.half(), other.half(), None, True, True, built_with=(32, False), grad=False
    ),
    "gated norm module": call("FusedRMSNormGated", x, other, built_with=(32, True, 0.1, "sigmoid")),
    "plain norm": call("RMSNorm", x, other, True, built_with=(32, True, True)),
    "gdn layer without a gate": call("GatedDeltaNet", x, built_with=LAYER | {"use_gate": False}),
    "gdn layer with padding": call("GatedDeltaNet", x.view(3, 3, 32), mask, built_with=LAYER),
    "kda layer with a bound": call("KimiDeltaAttention", x, built_with=LAYER | {"safe_gate": True, "lower_bound": -1}),
}


def run(label, names, device="cpu"):
    """The results, the inputs afterwards, and every gradient."""
    name, built_with, grad, inputs = CALLS[label]
    torch.manual_seed(0)
    function, parameters = names[name], []
    if built_with is not None:
        module = function(**built_with) if isinstance(built_with, dict) else function(*built_with)
        function = with_slow_decay(module).to(device)
        parameters = list(function.parameters())
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda t: t.to(device, copy=True).requires_grad_(grad and t.is_floating_point()), inputs
    )
    if name == "chunk_gated_delta_rule" and len(arguments) > 13:  # cu_seqlens_cpu
        arguments = (*arguments[:13], arguments[13].cpu(), *arguments[14:])
    given = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
    with torch.set_grad_enabled(grad):
        results = tree_leaves(function(*arguments, **keywords))
    outputs = {f"result {index}": each for index, each in enumerate(results) if each is not None}
    if grad:
        torch.autograd.backward([(each * torch.randn(each.shape).to(each)).sum() for each in outputs.values()])
    for index, each in enumerate(given + parameters):
        outputs[f"input {index}"] = each
        if each.grad is not None:
            outputs[f"gradient {index}"] = each.grad
    return {key: each.detach() for key, each in outputs.items()}
