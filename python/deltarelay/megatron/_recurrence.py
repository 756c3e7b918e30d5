"""Megatron's GDN and KDA layers, with `delta_mixer` between their projections."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.packed_seq_params import resolve_cp_group
from megatron.core.ssm.gated_delta_net import common, gdn, kda
from megatron.core.ssm.gdn_layer_config import GDNLayerConfig
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from .._mixer.training import delta_mixer
from ._checks import check_common_settings, may_split, require, require_none
from ._documents import documents_of, is_packed


@contextmanager
def _overridden(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class _Recurrence(common._GDNBase):  # type: ignore[misc]
    """Megatron builds, initialises and saves the parameters, and checkpoints the forward."""

    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        op = type(self).__name__
        check_common_settings(op, config)
        require(op, "activation_func", config.activation_func.__name__, "silu", "swish")
        for name in ("linear_num_key_heads", "linear_num_value_heads"):
            require(op, f"{name} modulo TP", getattr(config, name) % config.tensor_model_parallel_size, 0)
        # Its constructors ask for FLA, and for heads that the context-parallel ranks can divide among them.
        with (
            _overridden(common, HAVE_FLA=True),
            _overridden(kda, HAVE_FLA=True, HAVE_FLA_KDA=True),
            _overridden(config, context_parallel_size=1, dynamic_context_parallel=False),
        ):
            super().__init__(config, *arguments, **options)
        require(op, "use_qk_l2norm", self.use_qk_l2norm, True)
        if self.recompute_norm_out:
            raise ValueError(f"deltarelay.megatron.{op}: recompute_modules may have 'gdn', got 'gdn_norm_out'")
        if not getattr(getattr(self.out_norm, "weight", None), "is_rmsnorm_weight", False):
            raise ValueError(
                f"deltarelay.megatron.{op}: out_norm must be one of Megatron's RMS norms,"
                f" got {type(self.out_norm).__name__} with normalization = {config.normalization!r}"
            )

    def _setup_variant_attrs(self) -> None:
        super()._setup_variant_attrs()
        self.gated_delta_rule = delta_mixer

    def _validate_runtime_cp_size(self, cp_size: int) -> None:
        """Every rank keeps all of its heads, so any size will do."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Leaves out the variants' own forwards, which split by heads or call FLA."""
        return common._GDNBase.forward(self, *arguments, **options)

    def forward_pre_attn_and_core_attn(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        inference_context: Any = None,
        packed_seq_params: Any = None,
        sequence_len_offset: int | None = None,
        *,
        inference_params: Any = None,
        pg_collection: Any = None,
        **unused: Any,
    ) -> Tensor:
        """[T, B, hidden] to the input of the output projection."""
        op, config = type(self).__name__, self.config
        require_none(op, inference_context=inference_context, inference_params=inference_params)
        if is_packed(packed_seq_params):
            require(op, "the batch size of packed hidden_states", hidden_states.shape[1], 1)
        inputs, options = self._mixer_inputs(hidden_states)
        # The transposes follow the split, so the gradients join in the layout that the projection's backward reads.
        qkv, g, beta, gate = (x.transpose(0, 1) for x in inputs)
        rows, tokens, _ = qkv.shape  # With sequence parallelism, the projections have gathered the tokens.
        group = resolve_cp_group((pg_collection or self.pg_collection).cp, packed_seq_params)
        documents = documents_of(op, self, packed_seq_params, group, config.linear_cp_layout, tokens)

        # These two modules are not called, so their hooks do not wait for a distributed optimizer.
        ensure_params_ready([*self.conv1d.parameters(), self.out_norm.weight])
        norm_weight = self.out_norm.weight
        all_checkpointed = config.recompute_granularity == "full" and config.recompute_method == "uniform"
        output, _, _ = delta_mixer(
            qkv,
            g,
            beta,
            gate,
            conv_weight=self.conv1d.weight.squeeze(1),
            conv_bias=self.conv1d.bias,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            norm_weight=norm_weight.float() + 1 if config.layernorm_zero_centered_gamma else norm_weight,
            eps=config.layernorm_epsilon,
            key_heads=self.num_k_heads_local_tp,
            recompute=not (self.recompute_gdn or all_checkpointed),
            cu_seqlens=documents.cu_seqlens,
            cp_context=documents.cp_context,
            **options,
        )
        return output.transpose(0, 1).contiguous().view(tokens, rows, self.v_dim_local_tp)

    def _mixer_inputs(self, hidden_states: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
        """qkv, g, beta and gate, each [T, B, ...], and the variant's options."""
        raise NotImplementedError


class GatedDeltaNet(_Recurrence, gdn.GatedDeltaNet):  # type: ignore[misc]
    """Takes the arguments of Megatron's `GatedDeltaNet`, and has its parameters."""

    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        op = type(self).__name__
        require(op, "gdn_kernel_backend", config.gdn_kernel_backend, "fla", "torch")
        if may_split(config) and not isinstance(config, GDNLayerConfig):  # Only a hybrid stack converts layouts.
            require(op, "outside a HybridModel, linear_cp_layout", config.linear_cp_layout, config.attention_cp_layout)
        super().__init__(config, *arguments, **options)

    def _mixer_inputs(self, hidden_states: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
        sizes = [self.conv_dim_local_tp, *self.in_proj_split_sections[3:]]
        qkv, gate, beta, g = self.in_proj(hidden_states)[0].split(sizes, -1)
        return [qkv, g, beta, gate.unflatten(-1, (-1, self.value_head_dim))], {}


class KimiDeltaAttention(_Recurrence, kda.KimiDeltaAttention):  # type: ignore[misc]
    """Takes the arguments of Megatron's `KimiDeltaAttention`, and has its parameters."""

    def _mixer_inputs(self, hidden_states: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
        qkv, beta = self._through(hidden_states, self.in_proj), self._through(hidden_states, self.beta_proj)
        if self.two_stage_gates:
            g = self._through(hidden_states, self.f_a_proj, self.f_b_proj)
            gate = self._through(hidden_states, self.g_a_proj, self.g_b_proj)
        else:
            qkv, g, gate = qkv.split([self.conv_dim_local_tp, *self.in_proj_split_sections[3:]], -1)
        g, gate = (x.unflatten(-1, (self.num_v_heads_local_tp, -1)) for x in (g, gate))
        return [qkv, g, beta, gate], {"activation": "sigmoid", "lower_bound": self.config.kda_lower_bound}

    def _through(self, x: Tensor, *projections: Any) -> Tensor:
        for projection in projections:
            x, _ = self._proj(projection, x)
        return x

    def forward_post_core_attn(self, norm_out: Tensor) -> Any:
        return self._proj(self.out_proj, norm_out)
