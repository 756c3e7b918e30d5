"""FLA on deltarelay computes what FLA's own kernels do: call by call, packed, cached, and split over processes."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import deltarelay
from fla_calls import CALLS, THEIRS, run
from fla_models import LENGTHS, boundaries, enabled, make_model  # noqa: F401 (a fixture)
from hf_models import assert_agree, make_documents, packed, padded, with_gradients


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder, exit code and log of fla_stock.py. Parallel workers share one run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "fla"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "outcome.pt").exists():
            command = [sys.executable, Path(__file__).with_name("fla_stock.py"), folder]
            result = subprocess.run(command, capture_output=True, text=True, timeout=600)
            torch.save((result.returncode, result.stdout + result.stderr), folder / "outcome.pt")
    return folder, *torch.load(folder / "outcome.pt")


@pytest.fixture(scope="module")
def stock(launch):
    folder, _, log = launch
    assert (folder / "stock.pt").exists(), log
    return torch.load(folder / "stock.pt")


def test_processes(launch):
    _, code, log = launch
    assert code == 0, log


@pytest.mark.filterwarnings("ignore:.*transpose_state_layout")
@pytest.mark.parametrize("label", CALLS)
def test_a_call_means_what_it_does_in_fla(stock, enabled, label, device):
    for names in (THEIRS, THEIRS | vars(deltarelay.fla)):
        got = run(label, names, device)
        assert_agree(got, stock[label])
        assert {name: x.dtype for name, x in got.items()} == {name: x.dtype for name, x in stock[label].items()}


@pytest.mark.parametrize("fused", [True, False])
def test_a_packed_row_equals_each_document_alone(stock, enabled, rule, fused, device):
    model, documents = make_model(rule).to(device), make_documents(LENGTHS)
    model.config.fuse_cross_entropy = fused
    batch = {name: x.to(device) for name, x in packed(documents).items()}
    inputs = {"input_ids": batch["input_ids"], "cu_seqlens": boundaries(documents).to(device)}
    loss = model(**inputs, labels=batch["labels"]).loss
    assert_agree(with_gradients(model, loss, model(**inputs).logits[0]), stock[rule])


@pytest.mark.parametrize("prompt", [1, 20, 65])
def test_prefill_and_decoding_equal_one_pass(stock, enabled, rule, prompt, device):
    model, tokens = make_model(rule).to(device).eval(), make_documents(LENGTHS)[0][None, : prompt + 3].to(device)
    logits, cache = [], None
    with torch.inference_mode():
        for part in tokens.split([prompt, 1, 1, 1], 1):
            result = model(part, past_key_values=cache, use_cache=True)
            logits, cache = [*logits, result.logits[0]], result.past_key_values
    assert_agree({"logits": torch.cat(logits)}, {"logits": stock[rule]["logits"][: prompt + 3]})


def test_a_padded_batch_generates_as_each_prompt_does_without_a_cache(enabled, rule, device):
    model, prompts = make_model(rule).to(device).eval(), [each.to(device) for each in make_documents([9, 1, 4])]
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**padded(prompts, "left"), max_new_tokens=4, pad_token_id=0, **options)
    for prompt, tokens, logits in zip(prompts, result.sequences, torch.stack(result.logits, 1), strict=True):
        want = model(torch.cat([prompt, tokens[-4:-1]])[None], use_cache=False).logits[0, -4:]
        assert_agree({"logits": logits}, {"logits": want})
