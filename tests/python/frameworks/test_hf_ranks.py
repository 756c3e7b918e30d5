"""`deltarelay.hf` with the tokens split over ranks."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deltarelay import hf
from hf_models import (
    FAMILIES,
    HYBRID,
    assert_agree,
    each_alone,
    make_documents,
    make_model,
    packed,
    padded,
    transformers,
    with_gradients,
)
from hf_threads import summed, threads  # noqa: F401 (a fixture)

LENGTHS = (70, 1, 2, 37)


def check_split(threads, family, ranks, batch, prepare=lambda model: model, **options):
    models = [make_model(family, HYBRID) for _ in range(ranks)]

    def work(group, rank):
        model = hf.enable(models[rank], group=group)
        shard = hf.shard_batch(model, batch, **options)
        result = prepare(model)(**shard)
        return with_gradients(model, result.loss, shard["cp_context"].gather(result.logits)[0])

    assert_agree(summed(threads(ranks, work)), each_alone(family, LENGTHS, HYBRID))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_split_row_equals_each_document_alone(threads, family, ranks):
    batch = packed(make_documents(LENGTHS))
    check_split(threads, family, ranks, batch | {"labels": batch["input_ids"]})


def test_zigzag_with_boundaries_and_activation_checkpointing(threads):
    def checkpointed(model):
        model.gradient_checkpointing_enable()
        return model.train()

    collator = transformers.DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": each.tolist()} for each in make_documents(LENGTHS)])
    check_split(threads, "Qwen3_5", 2, batch, checkpointed, layout="zigzag")


@pytest.mark.usefixtures("compiler_on_threads")
def test_a_compiled_model(threads):
    check_split(threads, "Qwen3_5", 2, packed(make_documents(LENGTHS)), partial(torch.compile, backend="eager"))


def test_a_padded_batch_is_joined_without_its_padding(threads):
    input_ids = torch.nn.utils.rnn.pad_sequence(make_documents(LENGTHS), batch_first=True)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    check_split(threads, "Qwen3_5", 3, {"input_ids": input_ids, "attention_mask": mask, "labels": input_ids})


def test_other_tensors_go_with_their_tokens_and_come_back(threads):
    batch, models = padded(make_documents(LENGTHS), "left"), [make_model("Qwen3_5") for _ in range(3)]
    batch["advantages"] = torch.stack([batch["input_ids"], -batch["input_ids"]], 2) * 0.5

    def work(group, rank):
        shard = hf.shard_batch(hf.enable(models[rank], group=group), batch, layout="zigzag")
        assert torch.equal(shard["advantages"][..., 0], shard["input_ids"] * 0.5)
        assert torch.equal(hf.unshard(shard["advantages"], batch, shard["cp_context"]), batch["advantages"])

    threads(3, work)


def test_a_caller_may_cut_the_row_and_generation_is_not_split(threads):
    batch, models = packed(make_documents(LENGTHS)), [make_model("Qwen3_5", HYBRID) for _ in range(3)]

    def work(group, rank):
        shard = {name: batch[name].split([30, 42, 38], 1)[rank] for name in ("input_ids", "position_ids")}
        return hf.enable(models[rank], group=group)(**shard).logits[0]

    want = each_alone("Qwen3_5", LENGTHS, HYBRID)
    assert_agree({"logits": torch.cat(threads(3, work))}, {"logits": want["logits"]})

    def generate(model):
        return model.generate(batch["input_ids"][:, :5], max_new_tokens=3, do_sample=False).tolist()

    assert generate(hf.enable(make_model("Qwen3_5"), group=mock.Mock(dist.ProcessGroup))) == generate(
        make_model("Qwen3_5")
    )


def test_positions_missing_on_one_rank_raise_on_all(threads):
    batch, models = packed(make_documents([4])), [make_model("Qwen3_5") for _ in range(2)]

    def work(group, rank):
        with pytest.raises(ValueError, match="with its position_ids, got neither on rank 1"):
            hf.enable(models[rank], group=group)(
                batch["input_ids"], position_ids=None if rank else batch["position_ids"]
            )

    threads(2, work)


def test_a_bad_batch_is_refused(threads):
    model, batch = make_model("Qwen3_5"), packed(make_documents([4]))
    with pytest.raises(ValueError, match=r"must have been through enable\(model, group=...\)"):
        hf.shard_batch(hf.enable(model), batch)
    hf.enable(model, group=mock.Mock(dist.ProcessGroup, board=[None] * 5))
    for change, message in (
        ({"pixel_values": torch.ones(1)}, "batch must hold only .*, got pixel_values"),
        ({"input_ids": None}, "input_ids must be a tensor, got NoneType"),
        ({"labels": torch.ones(1, 3)}, r"labels must have the batch's shape \[B, T\], got \[1, 3\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 5])}, r"cu_seq_lens_q must rise from 0 to at most 4, got \[0, 5\]"),
        ({"cu_seq_lens_q": [0, 4]}, "cu_seq_lens_q must be an int32 or int64 tensor, got list"),
        ({"cu_seq_lens_q": torch.tensor([0, 1.5, 4])}, "must be an int32 or int64 tensor, got torch.float32"),
        ({}, "must have a token for each rank, got 4 tokens"),
    ):
        with pytest.raises((ValueError, TypeError), match=f"shard_batch: .*{message}"):
            hf.shard_batch(model, batch | change)
    with pytest.raises(ValueError, match="shard_batch: shard_sizes must give each rank a token"):
        hf.shard_batch(model, packed(make_documents([5])), shard_sizes=[0, 2, 1, 1, 1])


def test_the_fsdp_example_learns_and_matches_one_rank(tmp_path):
    root = Path(__file__).parents[3]
    model = make_model("Qwen3_5", HYBRID)
    model.resize_token_embeddings(256, mean_resizing=False)
    model.save_pretrained(tmp_path)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = [
        root / "examples/finetune_hf.py",
        tmp_path,
        root / "LICENSE",
        "--bytes",
        "--steps",
        "4",
        "--tokens",
        "501",
        "--slice-tokens",
        "125",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, "--nproc-per-node", "2", *script, "--learning-rate", "1e-2", "--output", tmp_path / "tuned"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    losses, norms = (list(map(float, re.findall(rf"{name} (\S+)", result.stdout))) for name in ("loss", "norm"))
    assert losses[-1] < losses[0]
    assert len(re.findall(r"[\d,]+ tokens/s  peak [\d,]+ MiB", result.stdout)) == 4

    documents = [each.strip().encode() for each in (root / "LICENSE").read_text().split("\n\n") if each.strip()]
    batch = {name: x[:, :501] for name, x in packed([torch.tensor(list(each)) for each in documents]).items()}
    loss = hf.enable(model)(**batch).loss
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    assert (losses[0], norms[0]) == pytest.approx((loss.item(), norm.item()), rel=2e-4)
    tuned = type(model).from_pretrained(tmp_path / "tuned")
    assert hf.enable(tuned)(**batch).loss < loss
