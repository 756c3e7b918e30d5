"""What is particular to the families with sparse attention. The tests of every family cover them too."""

from unittest import mock

import pytest
import torch

import oracle
from deltarelay import _native, hf
from hf_models import (
    INDEXED,
    LIMIT,
    assert_agree,
    configuration,
    each_alone,
    make_documents,
    make_model,
    model_class,
    packed,
    transformers,
    with_gradients,
)
from hf_threads import summed, threads  # noqa: F401 (a fixture)

pytestmark = pytest.mark.skipif(not INDEXED, reason="this release of transformers is too old for sparse attention")
LENGTHS = (70, 1, 2, 37)
SHARING = ("full_attention", "full_attention", "linear_attention")
WITH_NGRAMS_OR_POOLS = ["Qwen4Exp", "Glm5Next"]


@pytest.mark.parametrize("family", INDEXED)
def test_the_budget_matters_in_these_tests(family):
    model, (document,) = make_model(family), make_documents([70])
    config = configuration(family, **{"index_topk" if family == "Glm5Next" else "indexer_budget": 72})
    unlimited = model_class(family)(config).eval()
    unlimited.load_state_dict(model.state_dict())
    assert oracle.relative_error(model(document[None]).logits, unlimited(document[None]).logits) > 100 * LIMIT


@pytest.mark.parametrize("family", WITH_NGRAMS_OR_POOLS)
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("options", [{"layout": "zigzag"}, {"shard_sizes": [5, 1, 1, 103]}], ids=str)
def test_groups_and_ngrams_may_straddle_cuts(threads, family, low_memory, options):
    models, batch = [make_model(family) for _ in range(4)], packed(make_documents(LENGTHS))
    want = each_alone(family, LENGTHS)

    def work(group, rank):
        model = hf.enable(models[rank], group=group, low_memory=low_memory, slice_tokens=16)
        return with_gradients(model, model(**hf.shard_batch(model, batch, **options)).loss, want["logits"])

    assert_agree(summed(threads(4, work)), want)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("ranks", [None, 2])
def test_layers_that_share_a_choice_select_once(threads, low_memory, ranks):
    models, batch = [make_model("Glm5Next", SHARING) for _ in range(2)], packed(make_documents(LENGTHS))
    want = each_alone("Glm5Next", LENGTHS, SHARING)

    def work(group, rank):
        model = hf.enable(models[rank], group=group, low_memory=low_memory, slice_tokens=16)
        return with_gradients(model, model(**hf.shard_batch(model, batch) if group else batch).loss, want["logits"])

    with mock.patch.object(_native, "select_keys", wraps=_native.select_keys) as select:
        assert_agree(summed(threads(ranks, work)) if ranks else work(None, 0), want)
    assert len(select.call_args_list) == (ranks or 1)


@pytest.mark.parametrize("family", WITH_NGRAMS_OR_POOLS)
@pytest.mark.parametrize("low_memory", [False, True])
def test_rows_of_a_batch_without_a_cache(family, low_memory):
    model = hf.enable(make_model(family), low_memory=low_memory, slice_tokens=16)
    with mock.patch.object(_native, "select_keys", wraps=_native.select_keys) as select:
        logits = model(torch.stack(make_documents((37, 37)), 1).T, use_cache=False).logits
    assert select.called
    assert oracle.relative_error(logits.flatten(0, 1), each_alone(family, (37, 37))["logits"]) < LIMIT


@pytest.mark.parametrize("family", WITH_NGRAMS_OR_POOLS)
@pytest.mark.parametrize("marks", ["attention_mask", "cu_seq_lens_q"])
def test_rows_that_are_marked_as_documents_work_with_a_cache(family, marks):
    model, input_ids = hf.enable(make_model(family)), torch.stack(make_documents((37, 37)))
    cache, logits = transformers.DynamicCache(config=model.config), []
    for begin, end in ((0, 36), (36, 37)):
        marked = {
            "attention_mask": torch.tensor([[1], [2]]).expand(2, end),
            "cu_seq_lens_q": torch.arange(3) * (end - begin),
        }
        logits.append(model(input_ids[:, begin:end], cache=cache, **{marks: marked[marks]}).logits)
    assert oracle.relative_error(torch.cat(logits, 1).flatten(0, 1), each_alone(family, (37, 37))["logits"]) < LIMIT


@pytest.mark.parametrize("family", WITH_NGRAMS_OR_POOLS)
@pytest.mark.parametrize("low_memory", [False, True])
def test_offloaded_weights(family, low_memory):
    model = pytest.importorskip("accelerate").cpu_offload(make_model(family), torch.device("cpu"))
    batch = packed(make_documents(LENGTHS)) | {"labels": None}
    with torch.no_grad():
        logits = hf.enable(model, low_memory=low_memory, slice_tokens=64)(**batch).logits
    assert oracle.relative_error(logits[0], each_alone(family, LENGTHS)["logits"]) < LIMIT


def test_a_model_compiles_to_one_graph():
    family, layers = "Qwen4", ("linear_attention", "full_attention")
    model = hf.enable(make_model(family, layers))
    batch = packed(make_documents(LENGTHS)) | {"cu_seq_lens_q": torch.tensor([0, *LENGTHS]).cumsum(0)}
    result = torch.compile(model, fullgraph=True, backend="eager")(**batch)
    assert_agree(with_gradients(model, result.loss, result.logits[0]), each_alone(family, LENGTHS, layers))


def test_what_cannot_be_served_is_refused(monkeypatch):
    model, batch = hf.enable(make_model("Qwen4")).train(), packed(make_documents([3, 4]))
    with pytest.raises(ValueError, match="sparse attention on packed documents must have no prepared attention_mask"):
        model(**batch, attention_mask=torch.ones(1, 1, 7, 7))
    attention = model.model.layers[1].self_attn
    attention.attention_dropout = 0.1
    with pytest.raises(ValueError, match=r"attention_dropout must be 0 in training, got 0\.1"):
        model(**batch)
    monkeypatch.setattr("transformers.__version__", "5.26.0")
    with pytest.raises(ValueError, match=r"for qwen4, transformers must be release 5\.27 or later, got 5\.26\.0"):
        hf.enable(model)
    monkeypatch.setattr("transformers.__version__", "5.28.0")
    attention.indexer.register_buffer("offset", torch.ones(1))
    with pytest.raises(ValueError, match=r"got an attention layer with indexer\.offset"):
        hf.enable(model)
