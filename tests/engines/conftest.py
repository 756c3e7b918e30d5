"""The engines run on the CPU, offline and on loopback, and find the plugins as they would after an install."""

import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import tomllib
import torch

import deltarelay

ROOT = Path(__file__).parents[2]
OPS = [
    name
    for name in deltarelay.__all__
    if name.startswith(("causal_conv1d", "chunk_", "fused_recurrent_", "delta_mixer_"))
]

sys.path.append(str(ROOT / "tests/python"))
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_KIMI_K3_GEMM_AR="0",
    VLLM_MLA_DISABLE="1",  # With latent attention, a CPU gets neither prefix caching nor chunked prefill.
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)


@pytest.fixture(scope="session", autouse=True)
def entry_points(tmp_path_factory):
    """Those of pyproject.toml, since the package under test is a build folder."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    record = tmp_path_factory.mktemp("site") / "deltarelay-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: deltarelay\nVersion: 0\n")
    sections = (f"[{group}]\ndeltarelay = {points['deltarelay']}\n" for group, points in groups.items())
    (record / "entry_points.txt").write_text("".join(sections))
    sys.path.append(str(record.parent))


@pytest.fixture
def calls(monkeypatch):
    """For each op, the indices and flags that each of its calls was given."""
    seen = defaultdict(list)

    def recorded(name, op):
        def call(*arguments, **keywords):
            tensors = {key: x for key, x in keywords.items() if isinstance(x, torch.Tensor)}
            seen[name].append({key: x.tolist() for key, x in tensors.items() if not x.is_floating_point()})
            return op(*arguments, **keywords)

        return call

    for name in OPS:
        monkeypatch.setattr(deltarelay, name, recorded(name, getattr(deltarelay, name)))
    return seen
