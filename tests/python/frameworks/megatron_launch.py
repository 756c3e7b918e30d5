"""Runs the checks of megatron_alone.py on one rank, and those of megatron_split.py on two and four.

python tests/python/frameworks/megatron_launch.py cpu|cuda EMPTY_FOLDER
"""

# ruff: noqa: E402
import logging
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
sys.modules["fla"] = sys.modules["transformer_engine"] = None  # The adapter needs neither.
os.environ.update(TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

import torch
import torch.distributed as dist
import torch.multiprocessing as processes

import megatron_alone
import megatron_models
import megatron_split

CHECKS = {1: megatron_alone.CHECKS, 2: megatron_split.ON_TWO, 4: megatron_split.ON_FOUR}


def run(rank, ranks, device, folder):
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL then takes several ranks on one GPU.
    warnings.filterwarnings("error", "deltarelay")
    torch.set_num_threads(1)
    megatron_models.use_device(device, rank)
    megatron_models.replace_transformer_engine()
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store{ranks}", timedelta(seconds=120), ranks, rank)
    if ranks == 1:
        torch.save(megatron_models.stock_results(), folder / "stock.pt")
    megatron_models.STOCK.update(torch.load(folder / "stock.pt"))
    for check in CHECKS[ranks]:
        check()
        if rank == 0:
            worst = f": worst error {max(megatron_models.ERRORS):.1e}" if megatron_models.ERRORS else ""
            print(f"on {ranks}, {check.__name__}{worst}", flush=True)
        megatron_models.ERRORS.clear()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    device, folder = sys.argv[1], Path(sys.argv[2]).absolute()
    for ranks in CHECKS:  # A fork need not import again, but CUDA does not survive one.
        method = "spawn" if torch.cuda.is_available() else "fork"
        processes.start_processes(run, (ranks, device, folder), ranks, start_method=method)
