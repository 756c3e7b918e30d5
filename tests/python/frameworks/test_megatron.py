"""`deltarelay.megatron`. Megatron-Core is slow to import and keeps global state, so one script runs every check."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("megatron")  # Only the namespace, which takes no time.


def test_processes(device, tmp_path):
    command = [sys.executable, Path(__file__).with_name("megatron_launch.py"), device, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr[-20000:]
