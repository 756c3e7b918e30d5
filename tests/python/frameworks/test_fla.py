"""The signatures of `deltarelay.fla`, its switch, and what it refuses."""

import inspect
import sys
from importlib import import_module
from pkgutil import resolve_name

import pytest
import torch

from deltarelay import fla as ours
from fla_calls import GDN, HOMES, KDA, THEIRS, a_log, bias, cu_seqlens, mask, other, raw, weight, x
from fla_models import enabled  # noqa: F401 (a fixture)
from hf_models import assert_agree

METHODS = "ShortConvolution.forward", "ShortConvolution.step", "FusedRMSNormGated.forward"


def signature(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def theirs(name):
    return resolve_name(f"{HOMES[name.partition('.')[0]]}:{name}")


def test_every_name_has_the_signature_that_fla_gives_it():
    assert HOMES.keys() == set(ours.__all__) - {"FLACPContext", "disable", "enable"}
    for name in (*HOMES, *METHODS):
        assert signature(resolve_name(f"deltarelay.fla:{name}")) == signature(theirs(name)), name


@pytest.mark.parametrize(("name", "arguments"), [("ShortConvolution", (8, 4, True)), ("FusedRMSNormGated", (8,))])
def test_a_module_has_the_attributes_and_parameters_of_flas(name, arguments):
    def described(module):
        public = {key: value for key, value in vars(module).items() if not key.startswith("_")}
        return public, getattr(module, "state_size", None), {key: x.shape for key, x in module.state_dict().items()}

    assert described(getattr(ours, name)(*arguments)) == described(theirs(name)(*arguments))


def test_the_switch_keeps_signatures_and_leaves_nothing_behind():
    functions = [each for each in map(theirs, (*HOMES, *METHODS)) if inspect.isfunction(each)]
    modules = [import_module(name) for name in ("fla.modules", "fla.ops.cp.comm")]

    def state():
        parts = [(each.__code__, each.__defaults__, each.__kwdefaults__, dict(vars(each))) for each in functions]
        return parts, [set(vars(each)) for each in modules], {name for name in sys.modules if name.startswith("fla.")}

    before, signatures = state(), list(map(inspect.signature, functions))
    try:
        ours.enable()
        ours.enable()
        assert state() != before
        assert list(map(inspect.signature, functions)) == signatures  # verl and transformers filter keywords by them.
    finally:
        ours.disable()
    ours.disable()
    assert state() == before


def test_the_imports_of_ms_swift_and_megatron_work(enabled):
    from fla.modules.convolution import causal_conv1d
    from fla.modules.fused_norm_gate import rms_norm_gated
    from fla.modules.l2norm import l2norm

    assert [causal_conv1d, rms_norm_gated, l2norm] == list(map(theirs, ("causal_conv1d", "rms_norm_gated", "l2norm")))


def test_other_devices_keep_flas_own_kernels_where_we_have_none(enabled):
    loss, logits = resolve_name("fla.modules:FusedCrossEntropyLoss")(), torch.empty(2, 5, device="meta")
    with pytest.raises(AssertionError, match="Only support CUDA"):
        loss(logits, torch.empty(2, dtype=torch.int64, device="meta"))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_loss_on_the_cpu(enabled, reduction):
    options, labels = {"ignore_index": 3, "reduction": reduction}, torch.arange(9)
    got = resolve_name("fla.modules:FusedCrossEntropyLoss")(**options)(x[0], labels)
    assert_agree({"loss": got}, {"loss": torch.nn.functional.cross_entropy(x[0], labels, **options)})


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr("fla.__version__", "0.5.2")
    with pytest.raises(ValueError, match=r"enable: fla must be a release from 0\.6\.2 and before 0\.7, got 0\.5\.2"):
        ours.enable()


def test_a_context_of_stock_fla_is_refused(enabled):
    context = resolve_name("fla.ops.cp.context:get_cp_cu_seqlens")(torch.tensor([0, 18]), world_size=2, rank=0)
    with pytest.raises(TypeError, match=r"chunk_kda: cp_context must come from .* got a fla\.ops\.cp\.context\."):
        THEIRS["chunk_kda"](*KDA, cp_context=context)


GRAPH = {"use_graph": True, "max_num_seqs": 5, "cu_seqlens": cu_seqlens}
REFUSED = [
    ("chunk_gated_delta_rule", GDN, {"return_intermediate_states": True}, "return_intermediate_states must be False"),
    ("chunk_gated_delta_rule", GDN, {"head_first": True}, "head_first must be False, got True"),
    ("chunk_gated_delta_rule", GDN, {"use_gate_in_kernel": True}, "A_log must be a tensor"),
    ("chunk_kda", KDA, {"return_intermediate_states": True}, "return_intermediate_states must be False"),
    ("chunk_kda", KDA, {"safe_gate": True, "use_gate_in_kernel": True}, "lower_bound must be a number"),
    ("chunk_kda", KDA, {"state_v_first": True, "transpose_state_layout": True}, "state_v_first must come without"),
    ("chunk_kda", KDA, GRAPH, r"cu_seqlens must have max_num_seqs \+ 1 = 6 entries, got 3"),
    ("fused_recurrent_gated_delta_rule", GDN[:4], {"gv": raw}, "gv must be None"),
    ("fused_recurrent_gated_delta_rule", GDN[:4], {"beta": raw}, "beta must have shape"),
    ("fused_recurrent_gated_delta_rule", GDN[:4], {"chunk_size": 64}, "keywords must be .* got .*chunk_size"),
    ("causal_conv1d", (x,), {}, "weight must be a tensor, got NoneType"),
    ("causal_conv1d", (x, weight), {"seq_idx": mask}, "seq_idx must come with cu_seqlens"),
    ("fused_kda_gate", (raw, bias), {}, r"A_log must have 2 elements, got shape \[32\]"),
    ("fused_kda_gate", (raw, a_log, 16), {}, "dt_bias must be a tensor, got int"),
    ("fused_kda_gate", (bias,), {}, "g must have a dimension for the heads"),
    ("rms_norm_gated", (x, raw, None, None), {}, "g must have the rows of x"),
    ("rms_norm_gated", (x, other, None, a_log), {}, "bias must have shape"),
    ("rms_norm_gated", (x, other, None, None), {"residual": bias}, "residual must have the shape of x"),
]


@pytest.mark.parametrize(("name", "arguments", "keywords", "message"), REFUSED)
def test_a_call_that_cannot_be_honoured_is_refused(enabled, name, arguments, keywords, message):
    with pytest.raises((ValueError, TypeError), match=f"{name}: {message}"):
        THEIRS[name](*arguments, **keywords)


def test_a_module_that_cannot_be_honoured_is_refused(enabled):
    modules = import_module("fla.modules")
    for make, message in (
        (lambda: ours.ShortConvolution(8, 4, activation="relu"), "ShortConvolution: activation must be"),
        (lambda: ours.FusedRMSNormGated(8, activation="relu"), "FusedRMSNormGated: activation must be"),
        (lambda: ours.ShortConvolution(32, 4)(x, mask=mask, cu_seqlens=cu_seqlens), "mask must be None with"),
        (lambda: modules.GatedMLP(32, hidden_act="powlu")(x), "GatedMLP: hidden_act must be 'swish' on the CPU"),
        (lambda: modules.FusedCrossEntropyLoss(label_smoothing=0.1)(x[0], mask), "label_smoothing must be 0 on the"),
    ):
        with pytest.raises(ValueError, match=message):
            make()
