"""Times four layers of a hybrid model of transformers, three recurrent and one of attention, with random weights.

python benchmarks/models.py train      # on a GPU: a training step at Qwen3.5-9B's width, against the model on FLA
python benchmarks/models.py prefill    # on the CPU: a prompt, against stock transformers
"""

import argparse
import importlib
import inspect
import statistics
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import transformers

import deltarelay
from deltarelay._cli.bench import implementations
from deltarelay._cli.bench.timing import Timer
from deltarelay._cli.workloads import Shape

LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"], "pad_token_id": None}
QWEN_9B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4}
SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
PREFILL_MODELS = {
    "Qwen3_5": SMALL | {"num_key_value_heads": 2, "linear_num_value_heads": 16},
    "KimiLinear": SMALL | {"num_key_value_heads": 8, "linear_num_heads": 8, "mlp_layer_types": ["dense"] * 4},
}


def make_model(family, sizes, vocabulary, device, dtype):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(**LAYERS, **sizes, vocab_size=vocabulary, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        return model_class._from_config(config, dtype=dtype)


@contextmanager
def on_deltarelay(model):
    try:
        yield deltarelay.hf.enable(model)
    finally:
        deltarelay.hf.disable(model)


@contextmanager
def on_deltarelay_with_sdpa(model):
    """Attention as in the stock model, for one document, to tell its share of the difference from the rest."""

    def attend(q, k, v, *_, scale, **__):
        heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)[0].transpose(0, 1)

    with on_deltarelay(model), mock.patch("deltarelay.hf._attention.varlen_attention", attend):
        yield


@contextmanager
def on_fla(model, tokens, convolution=False):
    """The stock layers call FLA's recurrence, as they do wherever it is installed. Its version check is off."""
    source = sys.modules[type(model).__module__]
    op = implementations.fla(Shape("gdn", (tokens,), 16, 32), model.device.type, "typical", skip_triton_check=True)
    functions = {"torch_chunk_gated_delta_rule": lambda q, k, v, g, beta, **_: (op(q, k, v, g, beta), None)}
    if convolution:
        convolve = importlib.import_module("fla.modules.convolution").causal_conv1d
        functions["causal_conv1d_fn"] = lambda x, weight, bias, activation, **_: (
            convolve(x.mT, weight, bias, activation=activation)[0].mT
        )
    with mock.patch.multiple(source, **functions):
        yield


def on_fallbacks(model):
    """The PyTorch code of transformers, even where other kernels are installed."""
    source, stack = sys.modules[type(model).__module__], ExitStack()
    for name in ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"):
        if hasattr(source, name):
            stack.enter_context(mock.patch.object(source, name, inspect.unwrap(getattr(source, name))))
    return stack


def train(arguments):
    tokens, device = arguments.tokens or 16384, arguments.device
    contenders = {"deltarelay": on_deltarelay, "deltarelay, SDPA": on_deltarelay_with_sdpa}
    if not arguments.no_fla:
        if not arguments.fla_tune:
            importlib.import_module("deltarelay._cli.bench.fla_tuning").pin("gdn-long")
        contenders["FLA, SDPA"] = partial(on_fla, tokens=tokens)
        if arguments.fla_convolution:
            contenders["FLA with its convolution, SDPA"] = partial(on_fla, tokens=tokens, convolution=True)
    model = make_model("Qwen3_5", QWEN_9B if device == "cuda" else SMALL, arguments.vocabulary, device, torch.bfloat16)
    # Without a learning rate the weights stay, so all rows must show the same loss and norm.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0, fused=True)
    input_ids, timer = torch.randint(arguments.vocabulary, (1, tokens), device=device), Timer(device, 1, 2)

    def step():
        loss = model(input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    print(f"{tokens} tokens, bfloat16, AdamW. Peak memory is beyond the weights and the optimizer's state.\n")
    print(f"| {'kernels':30} | step ms | peak MiB |    loss | gradient norm | first step s |")
    failed = False
    for name, switched in contenders.items():
        try:
            with switched(model):
                start = time.perf_counter()
                loss, norm = (x.item() for x in step())
                first = time.perf_counter() - start
                figures = f"{timer.wall(step):7.1f} | {timer.peak_mib(step) or 0:8.0f} | {loss:7.4f} | {norm:13.4f}"
            print(f"| {name:30} | {figures} | {first:12.1f} |", flush=True)
        except Exception:  # One failure should not cost the other measurements.
            print(f"| {name:30} | failed: {traceback.format_exc(limit=-3)}", flush=True)
            optimizer.zero_grad()
            failed = True
    return failed


def timed_prefill(model, input_ids, clock):
    """The last logits, and milliseconds: of the whole call, and within the recurrent layers."""
    marks = []
    with ExitStack() as hooks:
        for layer in (each for each in model.modules() if hasattr(each, "conv1d")):
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: marks.append(-clock())))
            hooks.enter_context(layer.register_forward_hook(lambda *_: marks.append(clock())))
        start = clock()
        logits = model(input_ids, logits_to_keep=1).logits
        return logits, 1e3 * (clock() - start), 1e3 * sum(marks)


@torch.inference_mode()
def prefill(arguments):
    tokens, clock = arguments.tokens or 2048, time.process_time if arguments.processor_time else time.perf_counter
    input_ids = torch.randint(arguments.vocabulary, (1, tokens))
    print(f"{tokens} tokens, width {SMALL['hidden_size']}, float32, {torch.get_num_threads()} threads; medians of 3.\n")
    print("| model      | part             | stock ms | deltarelay ms | speed-up | logits differ by |")
    for family, sizes in PREFILL_MODELS.items():
        model = make_model(family, sizes, arguments.vocabulary, "cpu", torch.float32).eval()
        stock, ours = [], []
        for switched, runs in [(on_fallbacks, stock), (on_deltarelay, ours)] * 3:
            with switched(model):
                runs.append(timed_prefill(model, input_ids, clock))
        difference = (ours[0][0] - stock[0][0]).norm() / stock[0][0].norm()
        for column, part in enumerate(("whole model", "recurrent layers"), 1):
            before, after = (statistics.median(run[column] for run in runs) for runs in (stock, ours))
            figures = f"{before:8.0f} | {after:13.0f} | {before / after:8.2f} | {difference:16.1e}"
            print(f"| {family:10} | {part:16} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("task", choices=["train", "prefill"])
    add("--tokens", type=int, help="default: 16,384 to train, 2,048 to prefill")
    add("--vocabulary", type=int, default=32768, help="the logits of Qwen3.5's 248,320 would outweigh four layers")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="for train; the CPU takes a width of 1,024")
    add("--processor-time", action="store_true", help="for prefill on a busy machine, with one thread")
    add("--no-fla", action="store_true")
    add("--fla-tune", action="store_true", help="let FLA tune, for minutes, instead of replaying its H100 winners")
    add("--fla-convolution", action="store_true", help="add a row with FLA's convolution too, which first tunes")
    arguments = parser.parse_args()
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    return (train if arguments.task == "train" else prefill)(arguments)


if __name__ == "__main__":
    sys.exit(main())
