"""`context_parallel` on the real trainers, against the stock ones on each document alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from deltarelay import hf
from hf_models import assert_agree, each_alone, make_model, transformers

pytest.importorskip("trl")

HERE = Path(__file__).parent


def launch(device, folder, *launches):
    paths = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "" if device == "cpu" else "0"}
    command = [sys.executable, HERE / "trainer_runs.py", device, folder, *launches]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-10000:]
    return [torch.load(folder / f"{each.partition(',')[0]}.pt") for each in launches]


@pytest.mark.parametrize("launches", [("1x0", "2x2", "1x1,all_documents_in_one_step,sft_packing"), ("2x0", "4x2")])
def test_trainers(tmp_path, launches):
    """A split launch is compared with the stock one that has as many replicas."""
    stock, *others = launch("cpu", tmp_path, *launches)
    alone = each_alone("Qwen3_5", (70, 3, 2, 37, 43, 10, 77, 78))
    for found in others:
        for run, got in found.items():
            print(run)
            assert_agree(got, stock[run])
        step = found["all_documents_in_one_step"]
        gradients = {name: step.get(f"0 {name}") for name in alone}
        assert_agree(gradients | {"loss": step["1 loss"], "logits": alone["logits"]}, alone)


@pytest.mark.gpu
def test_sft_in_bfloat16_over_nccl(tmp_path):
    run = "_ten_steps_in_bfloat16"
    found = launch("cuda", tmp_path, f"1x1,{run}", f"2x2,{run}")
    one, two = (torch.stack([each[run][f"{step} loss"] for step in range(1, 11)]) for each in found)
    assert two[-1] < two[0]
    torch.testing.assert_close(two, one, rtol=2e-2, atol=0)


def test_what_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"trainer must be transformers\.Trainer or a subclass of it"):
        hf.context_parallel(dict)
    trainer, arguments = (
        hf.context_parallel(transformers.Trainer),
        transformers.TrainingArguments(tmp_path, use_cpu=True),
    )
    assert hf.context_parallel(trainer) is trainer is hf.context_parallel(transformers.Trainer)
    grouped = hf.enable(
        make_model("Qwen3_5"), group=torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    )
    classifier = transformers.AutoModelForSequenceClassification.from_config(make_model("Qwen3Next").config)
    for model, size, message in (
        (make_model("Qwen3_5"), 0, "cp_size must be a positive integer, got 0"),
        (make_model("Qwen3_5"), 2, "cp_size must divide the 1 processes, got 2"),
        (grouped, 1, "model must be enabled without a group"),
        (classifier, 1, "model must be a language model with one lm_head"),
    ):
        with pytest.raises(ValueError, match=f"context_parallel: {message}"):
            trainer(model, arguments, cp_size=size)
