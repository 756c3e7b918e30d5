"""What megatron_launch.py checks on one rank."""

import re
from functools import partial
from unittest import mock

import megatron.core
import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNet2, common, kda
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

import deltarelay.megatron as ours
from megatron_models import (
    MODELS,
    RECOMPUTATIONS,
    check,
    checkpoints_are_megatrons,
    cut,
    forward,
    layer_spec,
    make_config,
    make_model,
)


def packed_and_unpacked():
    for name in MODELS:
        check(name, "packed")
        check(name, "repacked", pad_to=8)
        check(name, "rows")


def recomputation():
    for settings in RECOMPUTATIONS:
        for name in ("gpt", "latent"):
            check(name, "packed", "repacked", "rows", **settings)


def the_host_does_not_read_the_boundaries():
    model = make_model("gpt")
    share = cut(model.config, "packed", pad_to=8)
    params = share.get_packed_seq_params()
    hidden_states = torch.randn(params.total_tokens, 1, 32, device=torch.cuda.current_device())
    reads = {name: mock.Mock(side_effect=AssertionError(name)) for name in ("cpu", "item", "tolist", "__bool__")}
    with mock.patch.multiple(torch.Tensor, **reads):
        assert model.decoder(hidden_states, None, packed_seq_params=params).shape == hidden_states.shape


def transformer_engines_extra_state_loads():
    model = make_model("gpt")
    state = model.state_dict() | {"decoder.layers.2.self_attention.core_attention._extra_state": torch.empty(0)}
    assert model.load_state_dict(state, strict=False) == ([], [])


def specs_are_converted():
    def mixer(stack, name):
        return getattr(stack.submodules, name).submodules.self_attention

    stack = ours.convert_spec(hybrid_stack_spec)
    assert mixer(stack, "gdn_layer").module is ours.GatedDeltaNet
    assert mixer(stack, "kda_layer").module is ours.KimiDeltaAttention
    for name in ("attention_layer", "mla_layer"):
        assert mixer(stack, name).submodules.core_attention is ours.DotProductAttention
    assert mixer(stack, "gdn2_layer").module is GatedDeltaNet2
    assert mixer(stack, "dsa_layer") == mixer(hybrid_stack_spec, "dsa_layer")
    assert mixer(hybrid_stack_spec, "gdn_layer").module is GatedDeltaNet
    assert mixer(ours.convert_spec(stack), "kda_layer") == mixer(stack, "kda_layer")

    stack = ours.convert_spec(hybrid_stack_spec, attention=False)
    assert mixer(stack, "gdn_layer").module is ours.GatedDeltaNet
    assert mixer(stack, "attention_layer") == mixer(hybrid_stack_spec, "attention_layer")

    by_name = ModuleSpec(("megatron.core.ssm.gated_delta_net", "GatedDeltaNet"))
    named, bound = ours.convert_spec([by_name, partial(DotProductAttention, softmax_scale=2)])
    assert (named.module, bound.func) == (ours.GatedDeltaNet, ours.DotProductAttention)
    assert bound.keywords == {"softmax_scale": 2}


def raises(text, kind=ValueError):
    return pytest.raises(kind, match=re.escape(text))


def bad_specs_and_releases_are_refused():
    with raises("got its subclass megatron_alone.Custom"):
        ours.convert_spec(ModuleSpec(type("Custom", (GatedDeltaNet,), {})))
    with raises("spec must name one of GatedDeltaNet, KimiDeltaAttention, got a ModuleSpec with none"):
        ours.convert_spec(layer_spec("*"), attention=False)
    with raises("attention must be a bool", TypeError):
        ours.convert_spec(layer_spec("*"), attention="no")
    with mock.patch.object(megatron.core, "__version__", "0.22.1"):
        for use in (lambda: ours.convert_spec(hybrid_stack_spec), lambda: ours.GatedDeltaNet):
            with raises("megatron-core must be release 0.21, got 0.22.1"):
                use()


def make_layer(symbol, params=(), **settings):
    """The settings skip Megatron's own checks, some of which want TransformerEngine."""
    config, spec = make_config("kda"), ours.convert_spec(layer_spec(symbol)).submodules.self_attention
    config = kda.KDALayerConfig.from_config(config) if symbol == "K" else config
    vars(config).update(settings)
    spec.params = spec.params | dict(params)
    if symbol != "*":
        spec.submodules.out_norm = WrappedTorchNorm
    layer = spec(config=config, layer_number=1, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    return layer.to(torch.cuda.current_device())


def bad_settings_are_refused():
    common_cases = [
        ("batch_invariant_mode must be False", {"batch_invariant_mode": True}),
        ("cuda_graph_impl must be 'none', got 'local'", {"cuda_graph_impl": "local", "context_parallel_size": 2}),
    ]
    recurrent_cases = [
        ("activation_func must be 'silu' or 'swish', got 'gelu'", {"activation_func": torch.nn.functional.gelu}),
        ("use_qk_l2norm must be True", {"params": {"use_qk_l2norm": False}}),
        ("RMS norms, got LayerNorm", {"normalization": "LayerNorm"}),
        ("got 'gdn_norm_out'", {"recompute_granularity": "selective", "recompute_modules": ["gdn_norm_out"]}),
        ("linear_num_key_heads modulo TP must be 0, got 2", {"tensor_model_parallel_size": 4}),
    ]
    gdn_cases = [
        ("gdn_kernel_backend must be 'fla' or 'torch'", {"gdn_kernel_backend": "transformer_engine"}),
        ("linear_cp_layout must be 'zigzag'", {"linear_cp_layout": "contiguous", "context_parallel_size": 2}),
    ]
    flags = ("qk_clip", "log_max_attention_logit", "fp8_dot_product_attention", "fp8_multi_head_attention")
    attention_cases = [
        ("softmax_type must be 'vanilla', got 'learnable'", {"softmax_type": "learnable"}),
        ("attn_logit_softcapping must be None, got 30.0", {"attn_logit_softcapping": 30.0}),
        ("window_size[1] must be 0, got 3", {"window_size": (3, 3)}),
        *((f"{flag} must be False, got True", {flag: True}) for flag in flags),
    ]
    for symbol, cases in {"G": recurrent_cases + gdn_cases, "K": recurrent_cases, "*": attention_cases}.items():
        for text, settings in common_cases + cases:
            with raises(text):
                make_layer(symbol, **settings)
    with raises("KDA requires equal key and value head counts"):  # From within Megatron's constructor.
        make_layer("K", linear_num_value_heads=4)
    assert (common.HAVE_FLA, kda.HAVE_FLA, kda.HAVE_FLA_KDA) == (False, False, False)


def bad_calls_are_refused():
    x = torch.randn(8, 1, 32, device=torch.cuda.current_device())
    boundaries, others = torch.tensor([[0, 3, 8], [0, 4, 8]], device=x.device).int()
    for symbol in "GK*":
        call = partial(make_layer(symbol), x, None)
        with raises("cu_seqlens_kv must be [0, 3, 8], got [0, 4, 8]"):
            call(packed_seq_params=PackedSeqParams("thd", boundaries, others))
        with raises("cu_seqlens_q must be a tensor, got NoneType", TypeError):
            call(packed_seq_params=PackedSeqParams("thd"))
        with raises("qkv_format must be 'thd', got None"):
            call(packed_seq_params=PackedSeqParams(None, boundaries, boundaries))
        with raises("got 'bshd'"):
            call(packed_seq_params=PackedSeqParams("bshd"))
    for symbol in "GK":
        with raises("inference_context must be None, got a StaticInferenceContext"):
            make_layer(symbol)(x, None, inference_context=StaticInferenceContext(1, 8))
        with raises("the batch size of packed hidden_states must be 1, got 2"):
            make_layer(symbol)(x.repeat(1, 2, 1), None, packed_seq_params=PackedSeqParams("thd", boundaries))

    layer, q = make_layer("*"), x.unflatten(-1, (4, 8))
    with raises("attention_mask must be None, got a Tensor"):
        layer(x, torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1))
    with raises("attention_bias must be None, got a Tensor"):
        layer(x, None, attention_bias=torch.zeros(1, 1, 8, 8))
    with raises("the tokens of key must be 1, got 8"):
        layer.core_attention(q[:1], q, q, None)
    with raises("attn_mask_type must be 'causal', got 'padding_causal'"):
        layer.core_attention(q, q, q, None, AttnMaskType.padding_causal)
    with raises("attn_mask_type must be 'causal', got 'no_mask'"):
        make_layer("*", {"attn_mask_type": AttnMaskType.no_mask})(x, None)
    with raises("torch.use_deterministic_algorithms must be True"):
        make_layer("*", deterministic_mode=True)(x, None)
    layer = make_layer("*", attention_dropout=0.1)
    with raises("attention_dropout must be 0, got 0.1"):
        layer(x, None)
    assert layer.eval()(x, None)[0].shape == x.shape


def weights_that_are_only_lent_are_waited_for():
    layer = make_layer("G")
    lent = [layer.conv1d.weight, layer.conv1d.bias, layer.out_norm.weight]
    callbacks = [mock.Mock() for _ in lent]
    for parameter, callback in zip(lent, callbacks, strict=True):
        setattr(parameter, megatron.core.utils.PARAM_READY_CALLBACK_ATTR, callback)
    layer(torch.randn(8, 1, 32, device=torch.cuda.current_device()), None)
    assert [callback.call_count for callback in callbacks] == [1, 1, 1]


def bfloat16_follows_float32():
    for name in ("gpt", "latent"):
        model = make_model(name)
        narrow, share = make_model(name, bf16=True, params_dtype=torch.bfloat16).bfloat16(), cut(model.config, "packed")
        losses = forward(narrow, share)[0]
        losses.sum().backward()
        torch.testing.assert_close(losses.mean(), forward(model, share)[0].mean(), rtol=2**-8, atol=0)
        assert all(parameter.grad.isfinite().all() for parameter in narrow.parameters()), name


CHECKS = [
    packed_and_unpacked,
    recomputation,
    checkpoints_are_megatrons,
    transformer_engines_extra_state_loads,
    the_host_does_not_read_the_boundaries,
    weights_that_are_only_lent_are_waited_for,
    bfloat16_follows_float32,
    specs_are_converted,
    bad_specs_and_releases_are_refused,
    bad_settings_are_refused,
    bad_calls_are_refused,
]
