"""Saves what FLA's own kernels compute in Triton's interpreter, and then forks the ranks of fla_ranks.py.

It is a program because Triton chooses the interpreter as it is imported. Usage: fla_stock.py FOLDER
"""

import os
import sys
from pathlib import Path

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1]))

import numpy
import torch
from triton.runtime import autotuner, interpreter

import fla_ranks
from fla_calls import CALLS, THEIRS, run
from fla_models import each_alone


class LoopIndex(int):
    def to(self, _):
        return int(self)


def prepare_the_interpreter():
    """It cannot time configurations, spreads a scalar comparison as integers, and gives loops plain indices."""
    autotuner.Autotuner.prune_configs = lambda self, _: self.configs[:1]
    autotuner.Autotuner._bench = lambda *_, **__: [0.0]
    autotuner.Autotuner.check_disk_cache = lambda self, key, configs, bench: bench()
    interpreter.InterpreterBuilder.create_splat = lambda self, kind, x: interpreter.TensorHandle(
        numpy.full(kind.shape, x.data.flat[0]), x.dtype.scalar
    )
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        """Triton 3.6 converts an array of one element to a number, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.", "fla.modules.")):
            module.range = lambda *bounds: map(LoopIndex, range(*bounds))


def main(folder):
    prepare_the_interpreter()
    stock = {label: run(label, THEIRS) for label in CALLS} | {rule: each_alone(rule) for rule in ("gdn", "kda")}
    torch.save(stock, folder / "stock.pt")
    torch.multiprocessing.start_processes(fla_ranks.main, (folder / "store", stock), 4, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
