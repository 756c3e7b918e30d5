"""Qwen3.5's images and videos under a split, against the stock model on each document alone."""

from functools import cache

import pytest
import torch

from deltarelay import hf
from hf_models import INDEXED, assert_agree, collated, make_vision_model, with_gradients, with_pictures
from hf_threads import summed, threads  # noqa: F401 (a fixture)

DOCUMENTS = [
    with_pictures(3, (1, 8, 12), 2, (3, 4, 6), 4, (1, 2, 4), 3),
    with_pictures(40),
    with_pictures(1, (2, 6, 4), 1, (1, 4, 4), 5),
]


@cache
def each_alone(family="Qwen3_5"):
    model = make_vision_model(family)
    logits = [model(**each, use_cache=False).logits[0] for each in DOCUMENTS]
    labels = torch.cat([each["input_ids"][0, 1:] for each in DOCUMENTS])
    loss = torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in logits]), labels)
    return with_gradients(model, loss, torch.cat(logits))


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [("Qwen3_5", 2, "zigzag"), ("Qwen3_5", 7, "contiguous")] + [("Qwen4Exp", 2, "zigzag")] * bool(INDEXED),
)
def test_cuts_may_fall_within_pictures(threads, family, ranks, layout):
    models, batch, patches = [make_vision_model(family) for _ in range(ranks)], collated(DOCUMENTS), {}

    def work(group, rank):
        model = hf.enable(models[rank], group=group)
        shard = hf.shard_batch(model, batch, layout=layout)
        patches[rank], result = len(shard["pixel_values"]), model(**shard)
        learned = [x for name, x in model.named_parameters() if ".indexer." not in name]
        assert None not in torch.autograd.grad(result.loss, learned, retain_graph=True, allow_unused=True)
        return with_gradients(model, result.loss, shard["cp_context"].gather(result.logits)[0])

    assert_agree(summed(threads(ranks, work)), each_alone(family))
    if ranks == 7:  # The fifth rank has only text, and encodes the smallest picture.
        assert [patches[rank] for rank in range(ranks)] == [96, 120, 48, 8, 8, 24, 40]


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("positions", ["found", "given"])
def test_token_logprobs_in_slices(threads, ranks, positions):
    models, batch = [make_vision_model() for _ in range(2)], collated(DOCUMENTS)
    if positions == "given":
        batch["position_ids"] = models[0].model.get_rope_index(**batch)[0]

    def work(group, rank):
        model = hf.enable(models[rank], group=group, low_memory=True, slice_tokens=16)
        logprobs = hf.token_logprobs(model, batch)
        found = with_gradients(model, -logprobs.sum() / logprobs.count_nonzero(), each_alone()["logits"])
        return found | {"loss": found["loss"] / (ranks or 1)}

    assert_agree(summed(threads(ranks, work)) if ranks else work(None, 0), each_alone())


def test_pictures_that_do_not_fit_the_text_are_refused():
    model, batch = hf.enable(make_vision_model()), collated(DOCUMENTS[:1])
    for change, message in (
        ({"image_grid_thw": None}, r"image_grid_thw must be \[N, 3\] and count the rows of pixel_values"),
        ({"input_ids": batch["input_ids"].clamp_max(9)}, "input_ids must have 26 tokens for pixel_values, got 0"),
        ({"mm_token_type_ids": None}, "images must come with mm_token_type_ids or position_ids"),
    ):
        with pytest.raises(ValueError, match=message):
            hf.token_logprobs(model, batch | change)
