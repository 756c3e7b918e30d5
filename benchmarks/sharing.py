"""Times forward + backward while another kernel holds some multiprocessors, as NCCL's do under FSDP.

python benchmarks/sharing.py
"""

import argparse
import ctypes
import statistics
import sys
import time
from functools import partial

import torch

import deltarelay
from deltarelay._cli.bench import attention, implementations
from deltarelay._cli.workloads import GPU_SHAPES, make_inputs

# A block of it has the threads and the shared memory to keep others off its multiprocessor, and only sleeps.
HOLD = b"""
.version 7.8
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 nanoseconds) {
  .reg .pred early;
  .reg .u64 now, end;
  .shared .align 8 .b8 room[40960];
  ld.param.u64 end, [nanoseconds];
  mov.u64 now, %globaltimer;
  st.volatile.shared.u64 [room], now;
  add.u64 end, end, now;
SLEEP:
  nanosleep.u32 2000;
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra SLEEP;
  ret;
}
"""
STEPS = 4


class Holder:
    def __init__(self):
        self._driver, self._stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream(priority=-1)
        module, self._kernel = ctypes.c_void_p(), ctypes.c_void_p()
        torch.cuda.synchronize()
        self._call("cuModuleLoadData", ctypes.byref(module), HOLD)
        self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"hold")

    def _call(self, name, *arguments):
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    def hold(self, blocks, milliseconds):
        nanoseconds = ctypes.c_uint64(int(1e6 * milliseconds))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        self._call("cuLaunchKernel", self._kernel, blocks, 1, 1, 1024, 1, 1, 0, stream, arguments, None)
        time.sleep(0.002)


def milliseconds(step):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # The host gets ahead.
    start.record()
    for _ in range(STEPS):
        step()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / STEPS


def operations():
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    for name in ("gdn-long", "kda-long"):
        yield name, implementations.ours(GPU_SHAPES[name], "cuda"), make_inputs(GPU_SHAPES[name], device="cuda")
    inputs = normal(1, 32768, 8192), normal(8192, 4)
    yield "convolution", lambda *each: deltarelay.causal_conv1d(*each, activation="silu")[0], inputs
    for name in ("long-128", "long-256"):
        shape = attention.GPU_SHAPES[name]
        inputs = [normal(shape.lengths[0], heads, shape.size) for heads in (shape.heads, *[shape.key_heads] * 2)]
        yield f"attention, {name}", partial(deltarelay.varlen_attention, causal=True), inputs


def gradients(operation, leaves, grad_output):
    return torch.autograd.grad(operation(*leaves), leaves, grad_output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--held", type=int, nargs="+", default=[8, 16])
    counts, holder = [0, *parser.parse_args().held], Holder()
    print(f"| {'':19} | ms, none held | " + " | ".join(f"times, {count:2} held" for count in counts[1:]) + " |")
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, operation, inputs in operations():
            leaves = [x.requires_grad_() for x in inputs]
            step = partial(gradients, operation, leaves, torch.randn_like(operation(*leaves)))
            long_enough = 20 + 2.5 * (STEPS + 1) * milliseconds(step)
            times = {count: [] for count in counts}
            for count in counts * 3:
                if count > 0:
                    holder.hold(count, long_enough)
                times[count].append(milliseconds(step))
            free, *held = map(statistics.median, times.values())
            print(f"| {name:19} | {free:13.2f} | " + " | ".join(f"{each / free:14.2f}" for each in held) + " |")


if __name__ == "__main__":
    sys.exit(main())
