"""Small language models of FLA, and documents for them."""

import copy
from functools import cache
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import cross_entropy

import deltarelay
from hf_models import VOCABULARY, make_documents, with_gradients

fla = pytest.importorskip("fla.models")

LENGTHS = (68, 1, 2, 25)
LABELS = sum(LENGTHS) - len(LENGTHS)
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "num_heads": 1}
_MODELS = {
    "gdn": (fla.GatedDeltaNetForCausalLM, {"num_hidden_layers": 2, "num_v_heads": 2, "expand_v": 1.5}),
    "kda": (fla.KDAForCausalLM, {"num_hidden_layers": 1, "num_v_heads": 2}),
}


@pytest.fixture
def enabled():
    deltarelay.fla.enable()
    yield
    deltarelay.fla.disable()


def with_slow_decay(module):
    """That lets a leak between documents or a lost state show."""
    for name, parameter in module.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.uniform_(-3, -2)
        elif name.endswith("norm.weight"):
            parameter.data.uniform_(0.5, 1.5)
    return module


@cache
def _model(rule):
    torch.manual_seed(0)
    model_class, sizes = _MODELS[rule]
    return with_slow_decay(model_class(model_class.config_class(**_SIZES, **sizes, initializer_range=0.15)))


def make_model(rule):
    return copy.deepcopy(_model(rule)).train()


def boundaries(documents):
    return torch.tensor([0, *accumulate(map(len, documents))], dtype=torch.int32)


def each_alone(rule):
    """The mean loss over all labels, the logits [tokens, vocabulary] and each parameter's gradient."""
    model, documents = make_model(rule), make_documents(LENGTHS)
    logits = [model(each[None]).logits[0] for each in documents]
    total = sum(cross_entropy(x[:-1], ids[1:], reduction="sum") for x, ids in zip(logits, documents, strict=True))
    return with_gradients(model, total / LABELS, torch.cat(logits))
