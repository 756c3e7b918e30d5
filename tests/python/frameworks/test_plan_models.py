"""What `deltarelay plan --model` counts, against the models of transformers."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from deltarelay import hf
from hf_models import DENSE, make_documents, make_model, packed, transformers
from hf_threads import threads  # noqa: F401 (a fixture)
from plans import parts, step

pytestmark = pytest.mark.framework
TOKENS = 64
VARIANTS = [
    ("Qwen3Next", {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]}),
    ("KimiLinear", {"q_lora_rank": 768}),
    ("OlmoHybrid", {"num_key_value_heads": 6, "tie_word_embeddings": True}),
]


def saved(config):
    return json.loads(config.to_json_string())


def default_config(family, **changes):
    return getattr(transformers, f"{family}ForCausalLM").config_class(**changes)


@pytest.mark.parametrize(
    ("family", "changes"), [(name, {}) for name in DENSE] + [each for each in VARIANTS if each[0] in DENSE]
)
def test_the_parameters_are_the_model_s_matrices(family, changes):
    config = default_config(family, num_hidden_layers=7, **changes)
    with torch.device("meta"):
        model = getattr(transformers, f"{family}ForCausalLM")(config)
    matrices = [x for name, x in model.named_parameters() if x.dim() > 1 and 1 not in x.shape and "A_log" not in name]
    assert step(saved(config), [8]).parameters == sum(x.numel() for x in matrices)


@pytest.mark.parametrize("family", DENSE)
def test_layers_without_a_list_follow_the_family_s_rule(family):
    for layers in range(2, 14):
        listed = saved(default_config(family, num_hidden_layers=layers))
        assert parts(listed | {"layer_types": None, "mlp_layer_types": None}, [4096]) == parts(listed, [4096])


def test_olmo_derives_the_sizes_that_it_leaves_out():
    whole = saved(default_config("OlmoHybrid"))
    short = {key: value for key, value in whole.items() if not key.startswith(("linear_", "num_key"))}
    assert parts(short, [4096]) == parts(whole, [4096])


def counted_flop(model, batch):
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(**batch).loss.backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("checkpointing", ["low_memory", "layers", "none"])
def test_the_products_are_those_that_a_step_runs(family, checkpointing):
    model = hf.enable(make_model(family).train(), low_memory=checkpointing == "low_memory")
    if checkpointing == "layers":
        model.gradient_checkpointing_enable()
    predicted = step(saved(model.config), [TOKENS], checkpointing=checkpointing).product_flop
    assert predicted == pytest.approx(counted_flop(model, packed(make_documents([TOKENS]))), rel=0.03)


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_split_repeats_more_products(family, threads):
    def work(group, rank):
        model = hf.enable(models[rank], group=group, low_memory=True)
        return counted_flop(model, hf.shard_batch(model, packed(make_documents([TOKENS]))))

    models = [make_model(family).train() for _ in range(2)]
    assert step(saved(models[0].config), [TOKENS], 2).product_flop == pytest.approx(max(threads(2, work)), rel=0.03)
