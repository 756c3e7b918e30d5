"""`deltarelay.hf` on one rank, against stock transformers."""

import copy
import importlib
import pickle

import pytest
import torch

import oracle
from deltarelay import hf
from hf_models import (
    FAMILIES,
    LIMIT,
    assert_agree,
    each_alone,
    make_documents,
    make_model,
    make_vision_model,
    packed,
    padded,
    transformers,
    with_gradients,
)

LENGTHS = (70, 1, 2, 37)
every_family = pytest.mark.parametrize("family", FAMILIES)


def run(model, **batch):
    device = model.device
    result = model(**{name: x.to(device) for name, x in batch.items()})
    return with_gradients(model, result.loss, result.logits.flatten(0, 1))


@every_family
@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens_q"])
def test_a_packed_row_equals_each_document_alone(device, family, boundaries):
    batch = packed(make_documents(LENGTHS))
    if boundaries == "cu_seq_lens_q":
        del batch["position_ids"]
        batch["cu_seq_lens_q"] = torch.tensor([0, *LENGTHS]).cumsum(0).int()
    assert_agree(run(hf.enable(make_model(family).to(device)), **batch), each_alone(family, LENGTHS))


@every_family
def test_stock_transformers_leaks_in_that_test(family):
    logits = make_model(family)(**packed(make_documents(LENGTHS)), use_cache=False).logits[0]
    assert oracle.relative_error(logits[-20:], each_alone(family, LENGTHS)["logits"][-20:]) > 100 * LIMIT


@every_family
def test_activation_checkpointing(family):
    model = hf.enable(make_model(family)).train()
    model.gradient_checkpointing_enable()
    assert_agree(run(model, **packed(make_documents(LENGTHS))), each_alone(family, LENGTHS))


@every_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch(family, side):
    batch = padded(make_documents(LENGTHS), side)
    real = batch["attention_mask"].bool()
    batch["labels"] = batch["input_ids"].masked_fill(~real | (real.cumsum(1) == 1), -100)
    got = run(hf.enable(make_model(family)), **batch)
    assert_agree(got | {"logits": got["logits"][real.flatten()]}, each_alone(family, LENGTHS))


def test_rows_that_are_both_packed_and_padded():
    documents = make_documents(LENGTHS)
    rows = [packed(documents[:2]), packed(documents[2:])]
    batch = padded([row["input_ids"][0] for row in rows], "left")
    batch["position_ids"] = padded([row["position_ids"][0] for row in rows], "left")["input_ids"]
    logits = hf.enable(make_model("Qwen3_5"))(**batch).logits[batch["attention_mask"].bool()]
    assert oracle.relative_error(logits, each_alone("Qwen3_5", LENGTHS)["logits"]) < LIMIT


def test_a_mask_of_document_numbers():
    documents = make_documents(LENGTHS)
    batch = padded([torch.cat(documents[:2]), torch.cat(documents[2:])], "right")
    batch["attention_mask"][0, LENGTHS[0] :] *= 2
    batch["attention_mask"][1, LENGTHS[2] :] *= 2
    logits = hf.enable(make_model("Qwen3_5"))(**batch).logits[batch["attention_mask"].bool()]
    assert oracle.relative_error(logits, each_alone("Qwen3_5", LENGTHS)["logits"]) < LIMIT


def test_documents_on_the_three_rotary_axes():
    """Each has two tokens of text, an image of 2 x 2 patches, and two more of text."""
    axes = torch.tensor([[0, 1, 2, 2, 2, 2, 4, 5], [0, 1, 2, 2, 3, 3, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]])[:, None]
    model, documents = make_model("Qwen3_5"), make_documents([8, 8])
    want = torch.cat([model(each[None], position_ids=axes).logits for each in documents], 1)
    got = hf.enable(model)(torch.cat(documents)[None], position_ids=axes.repeat(1, 1, 2)).logits
    assert oracle.relative_error(got, want) < LIMIT


def test_a_prepared_mask_over_packed_documents():
    batch = packed(make_documents(LENGTHS))
    mask = torch.block_diag(*[torch.ones(length, length).tril() for length in LENGTHS]).bool()[None, None]
    model, want = hf.enable(make_model("Qwen3_5")), each_alone("Qwen3_5", LENGTHS)
    assert_agree(run(model, **batch, attention_mask=mask), want)
    logits = model(**batch, attention_mask={"full_attention": None, "linear_attention": None}).logits[0]
    assert oracle.relative_error(logits, want["logits"]) < LIMIT


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padding_within_a_row_means_what_it_does_in_transformers(implementation):
    model, input_ids = make_model("Qwen3_5"), make_documents([9])[0][None]
    model.set_attn_implementation(implementation)
    mask = torch.tensor([[1, 1, 0, 0, 1, 1, 1, 0, 1]])
    want = model(input_ids, mask).logits
    for number in (1, 2):
        assert oracle.relative_error(hf.enable(model)(input_ids, number * mask).logits, want) < LIMIT


@every_family
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_generation_gives_the_same_tokens(device, family, options):
    options = options | {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    batch = padded(make_documents([2, 9, 5]), "left")
    want = make_model(family).generate(**batch, **options)
    got = hf.enable(make_model(family).to(device)).generate(
        **{name: x.to(device) for name, x in batch.items()}, **options
    )
    assert got.sequences.tolist() == want.sequences.tolist()
    assert oracle.relative_error(torch.stack(got.logits), torch.stack(want.logits)) < LIMIT


@every_family
def test_a_cached_prefix_continues_by_any_number_of_tokens(family):
    model, (document,) = hf.enable(make_model(family)), make_documents([20])
    cache = transformers.DynamicCache(config=model.config)
    # The cache is the fourth argument under either of its names.
    logits = torch.cat([model(part[None], None, None, cache).logits[0] for part in document.split([2, 1, 11, 6])])
    assert oracle.relative_error(logits, each_alone(family, (20,))["logits"]) < LIMIT


@every_family
def test_assisted_generation(family):
    if not hasattr(transformers.DynamicCache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of transformers cannot roll a recurrent state back")
    model, prompt = make_model(family), torch.arange(61).repeat(2)[None]  # Every token has a draft to follow it.
    options = {"max_new_tokens": 8, "do_sample": False}
    want = model.generate(prompt, **options)
    assert hf.enable(model).generate(prompt, **options, prompt_lookup_num_tokens=3).tolist() == want.tolist()


def test_the_text_of_a_vision_model():
    model, text = make_vision_model(), make_model("Qwen3_5")
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head = text.lm_head
    logits = hf.enable(model)(**packed(make_documents(LENGTHS))).logits[0]
    assert oracle.relative_error(logits, each_alone("Qwen3_5", LENGTHS)["logits"]) < LIMIT
    prompt, options = make_documents([7])[0][None], {"max_new_tokens": 4, "do_sample": False}
    assert model.generate(prompt, **options).tolist() == text.generate(prompt, **options).tolist()


@every_family
def test_autocast_and_bfloat16(device, family):
    batch, want = packed(make_documents(LENGTHS)), each_alone(family, LENGTHS)["loss"]
    model = hf.enable(make_model(family).to(device))
    with torch.autocast(device, torch.bfloat16):
        mixed = run(model, **batch)
    for got in (mixed, run(model.bfloat16(), **batch)):
        assert oracle.relative_error(got["loss"], want) < 2e-2
        assert all(x.isfinite().all() for x in got.values())


@every_family
def test_only_that_model_changes_and_only_until_it_is_disabled(family, tmp_path):
    model, batch = make_model(family), packed(make_documents(LENGTHS))
    sibling = type(model)(model.config).eval()
    sibling.load_state_dict(model.state_dict())
    want, attributes = model(**batch).logits, [set(vars(each)) for each in model.modules()]
    model.save_pretrained(tmp_path / "before")

    assert hf.enable(hf.enable(model)) is model
    assert not torch.allclose(model(**batch).logits, want)
    assert torch.equal(sibling(**batch).logits, want)
    model.save_pretrained(tmp_path / "after")
    for path in (tmp_path / "before").iterdir():
        assert path.read_bytes() == (tmp_path / "after" / path.name).read_bytes()

    assert torch.equal(hf.disable(model)(**batch).logits, want)
    assert [set(vars(each)) for each in model.modules()] == attributes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_switched_and_has_its_own_weights(duplicate):
    model = hf.enable(make_model("Qwen3_5"))
    other = duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_agree(run(other, **packed(make_documents(LENGTHS))), each_alone("Qwen3_5", LENGTHS))


def test_a_model_compiles_to_one_graph():
    layers = ("linear_attention", "full_attention")
    model = hf.enable(make_model("Qwen3_5", layers))
    batch = packed(make_documents(LENGTHS)) | {"cu_seq_lens_q": torch.tensor([0, *LENGTHS]).cumsum(0)}
    result = torch.compile(model, fullgraph=True, backend="aot_eager")(**batch)
    assert_agree(with_gradients(model, result.loss, result.logits[0]), each_alone("Qwen3_5", LENGTHS, layers))


def test_what_is_unknown_is_refused_by_name(monkeypatch):
    llama = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, hidden_size=32, num_hidden_layers=0))
    with pytest.raises(ValueError, match=r"enable: model must be one of .*qwen3_next.*, got .*LlamaModel"):
        hf.enable(llama)
    with pytest.raises(TypeError, match="group must be a process group"):
        hf.enable(make_model("Qwen3_5"), group=2)
    monkeypatch.setattr("transformers.__version__", "5.16.1")
    with pytest.raises(ValueError, match=r"transformers must be release 5\.17 or later, got 5\.16\.1"):
        hf.enable(make_model("Qwen3_5"))


@every_family
def test_a_newer_release_runs_with_a_warning_while_its_classes_look_the_same(monkeypatch, family):
    model = make_model(family)
    monkeypatch.setattr("transformers.__version__", "6.0.0.dev0")
    with pytest.warns(UserWarning, match=r"tested with transformers up to 5\.27, not with 6\.0\.0"):
        hf.enable(model)
    assert_agree(run(model, **packed(make_documents(LENGTHS))), each_alone(family, LENGTHS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.linear_attn.register_buffer("decay", torch.ones(1)), "a recurrent layer with decay"),
        (lambda layer: delattr(layer.linear_attn, "in_proj_z"), "a recurrent layer without in_proj_z"),
        (lambda layer: setattr(layer, "linear_attn", torch.nn.Identity()), "1 recurrent and 1 attention layers"),
    ],
)
def test_a_newer_release_with_other_layers_is_refused(monkeypatch, change, message):
    model = make_model("Qwen3_5")
    change(model.model.layers[0])
    monkeypatch.setattr("transformers.__version__", "5.28.0")
    with pytest.raises(ValueError, match=f"qwen3_5 must be built as in transformers 5.27, got {message}"):
        hf.enable(model)
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_registered_family(monkeypatch):
    """Its layers halve the output gate's input."""
    stock = transformers.models.qwen3_5.modeling_qwen3_5
    model, want = make_model("Qwen3_5"), each_alone("Qwen3_5", LENGTHS)
    model.model.__class__ = decoder = type("Decoder", (stock.Qwen3_5TextModel,), {})
    for layer in model.model.layers[::2]:
        layer.linear_attn.in_proj_z.weight.data *= 2
    parts = {
        "decoder": decoder,
        "recurrence": stock.Qwen3_5GatedDeltaNet,
        "attention": stock.Qwen3_5Attention,
        "project": lambda self, x: (self.in_proj_qkv(x), self.in_proj_a(x), self.in_proj_b(x), self.in_proj_z(x) / 2),
        "weights": lambda self: {
            "conv_weight": self.conv1d.weight[:, 0],
            "norm_weight": self.norm.weight,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "key_heads": self.num_k_heads,
        },
    }
    monkeypatch.setattr(hf._families, "FAMILIES", list(hf._families.FAMILIES))
    with pytest.raises(TypeError, match=r"register_family: attention must be a subclass of torch\.nn\.Module"):
        hf.register_family(**parts | {"attention": "Qwen3_5Attention"})
    hf.register_family(**parts, output="o_proj")
    with pytest.raises(ValueError, match="Decoder must be built as registered, got a recurrent layer without o_proj"):
        hf.enable(model)
    hf.register_family(**parts)
    logits = hf.enable(model)(**packed(make_documents(LENGTHS))).logits[0]
    assert oracle.relative_error(logits, want["logits"]) < LIMIT
    prompt = {"input_ids": make_documents([7])[0][None], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**prompt), make_model("Qwen3_5").generate(**prompt))


def test_the_switch_outlasts_the_package_kernels(tmp_path):
    pytest.importorskip("kernels")
    make_model("Qwen3_5").save_pretrained(tmp_path)
    model = hf.enable(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    for mode in (True, False):
        model.train(mode)
        assert "forward" not in vars(model.model.layers[0].linear_attn)
        assert_agree(run(model, **packed(make_documents(LENGTHS))), each_alone("Qwen3_5", LENGTHS))
    assert not any("forward" in vars(each) for each in hf.disable(model).modules())


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_replica_runs_its_own_weights(monkeypatch, low_memory):
    model = hf.enable(make_model("Qwen3_5"), low_memory=low_memory)
    # This is the only step of `replicate` that needs a GPU.
    replicate = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicate, "_broadcast_coalesced_reshape", lambda xs, *_, **__: [[x.clone() for x in xs]])
    (replica,) = replicate.replicate(model, [0])
    for parameter in model.parameters():
        parameter.data.zero_()
    loss = replica(**packed(make_documents(LENGTHS))).loss
    assert oracle.relative_error(loss, each_alone("Qwen3_5", LENGTHS)["loss"]) < LIMIT


def test_calls_that_would_leak_are_refused():
    model, batch = hf.enable(make_model("Qwen3_5")), packed(make_documents([3, 4]))
    with pytest.raises(ValueError, match="each row must be one document where a cache is passed"):
        model(batch["input_ids"], None, batch["position_ids"], transformers.DynamicCache(config=model.config))
    hole = torch.tensor([[1, 0, 1, 1, 1, 1, 1]])
    with pytest.raises(ValueError, match="must pad packed documents only at their ends"):
        model(**batch, attention_mask=hole)
    with pytest.raises(ValueError, match="must have no padding with cu_seq_lens_q"):
        model(**batch, attention_mask=hole, cu_seq_lens_q=torch.tensor([0, 3, 7]))
    numbers = torch.tensor([[1] * 7 + [2] * 7])
    with pytest.raises(ValueError, match="and no number but 1"):
        model(**batch, attention_mask=numbers[:, 4:11], cu_seq_lens_q=torch.tensor([0, 7]))
    with pytest.raises(ValueError, match="must hold 0 for padding and positive numbers, got -10000"):
        model(**batch, attention_mask=(hole - 1) * 1e4)
    cache = transformers.DynamicCache(config=model.config)
    model(batch["input_ids"], None, None, cache)
    with pytest.raises(ValueError, match="each row must be one document where a cache is passed"):
        model(batch["input_ids"], numbers, None, cache)
    for packing in ({"position_ids": batch["position_ids"]}, {"cu_seq_lens_q": torch.tensor([0, 3])}):
        with pytest.raises(ValueError, match="each row must be one document where a cache is passed"):
            model(batch["input_ids"], None, packing.pop("position_ids", None), cache, **packing)
    assert cache.get_seq_length() == 7


def test_keywords_that_would_be_ignored_are_refused():
    model, input_ids = hf.enable(make_model("Qwen3_5")), make_documents([4])[0][None]
    for keywords, message in (
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "seq_idx must come with position_ids or cu_seq_lens_q"),
        ({"is_causal": False}, "is_causal must be True"),
        ({"cu_seq_lens_q": [0, 4]}, "cu_seq_lens_q must be a tensor, got list"),
        ({"softcap": 30.0}, "attention must be a plain softmax, got one with softcap"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model(input_ids, **keywords)
    with pytest.raises(ValueError, match="cu_seq_lens_q must count through all 2 rows of 4 tokens, got an end at 4"):
        model(input_ids.repeat(2, 1), cu_seq_lens_q=torch.tensor([0, 1, 4]))
    hf.enable(model, group=torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1))
    with pytest.raises(ValueError, match="cu_seq_lens_q must go through shard_batch"):
        model(input_ids, position_ids=torch.arange(4)[None], cu_seq_lens_q=torch.tensor([0, 2, 4]))


def test_boundaries_that_are_the_rows_work_with_a_cache():
    model, input_ids = make_model("Qwen3_5"), torch.stack(make_documents([5, 5]))
    want, cache = model(input_ids).logits, transformers.DynamicCache(config=model.config)
    got = hf.enable(model)(input_ids, None, None, cache, cu_seq_lens_q=torch.tensor([0, 5, 10])).logits
    assert oracle.relative_error(got, want) < LIMIT
    assert cache.get_seq_length() == 5
