"""Ranks as processes, over Gloo and NCCL."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import deltarelay
from deltarelay._cli.main import main


@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 4), *(pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (2, 3, 4))]
)
def test_processes(device, ranks, tmp_path):
    script = Path(__file__).with_name("distributed_rank.py")
    # NCCL takes several ranks on one GPU if it believes that they are on different hosts.
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    logs = [tmp_path / f"rank{rank}.log" for rank in range(ranks)]
    processes = []
    for rank, log in enumerate(logs):
        command = [sys.executable, script, device, str(rank), str(ranks), tmp_path / "rendezvous"]
        with log.open("w") as output:
            environment = loopback | {"NCCL_HOSTID": f"rank{rank}"}
            processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
    try:
        for _ in range(300):
            codes = [process.poll() for process in processes]
            if None not in codes or any(codes):
                break
            with suppress(subprocess.TimeoutExpired):
                processes[codes.index(None)].wait(1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert codes == [0] * ranks, "\n".join(f"{log.name}:\n{log.read_text()[-3000:]}" for log in logs)


def test_a_context_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        deltarelay.build_cp_context(torch.tensor([0, 8]), None)


def test_verify_needs_torchrun(monkeypatch, capsys):
    monkeypatch.delenv("RANK", raising=False)
    assert main(["verify"]) == 2
    assert "torchrun" in capsys.readouterr().err
