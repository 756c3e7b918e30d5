"""The names of flash-linear-attention (FLA) 0.6, with its signatures and meaning. Only `enable` imports FLA."""

from ._context import FLACPContext, build_cp_context
from ._convolution import causal_conv1d, causal_conv1d_update
from ._delta_rule import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule, fused_recurrent_kda
from ._gates import fused_gdn_gate, fused_kda_gate
from ._modules import FusedRMSNormGated, ShortConvolution
from ._norms import l2norm, rms_norm_gated
from ._switch import disable, enable

__all__ = [
    "FLACPContext",
    "FusedRMSNormGated",
    "ShortConvolution",
    "build_cp_context",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "disable",
    "enable",
    "fused_gdn_gate",
    "fused_kda_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "l2norm",
    "rms_norm_gated",
]
