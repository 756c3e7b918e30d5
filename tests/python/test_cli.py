import json
import subprocess
import sys

import pytest

import deltarelay
import oracle
from deltarelay._bench import attention, command, convolution, decoding, implementations
from deltarelay._bench.workloads import Shape, make_inputs
from deltarelay._cli import main


def test_info_names_the_instruction_set_in_use(monkeypatch):
    monkeypatch.setenv("DELTARELAY_CPU_ISA", "portable")
    output = subprocess.run([sys.executable, "-m", "deltarelay", "info"], capture_output=True, text=True, check=True)
    assert f"deltarelay {deltarelay.__version__}" in output.stdout
    assert "cpu: portable" in output.stdout


def test_bench_writes_a_table_and_json(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(command.SHAPES, "kda-cpu", Shape("kda", (500, 100), 1, 1))
    path = tmp_path / "results.json"
    options = (
        f"--device {device} --shapes kda-cpu --dtypes bfloat16 --peers --repeats 1 --as-rank 3/8 --batch-invariant"
    )
    assert main(["bench", *options.split(), "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["implementation"] for row in rows] == [
        "deltarelay",
        "deltarelay invariant",
        "deltarelay as 3/8",
        "floor",
    ]
    assert all(row["forward_ms"] > 0 and row["both_ms"] > 0 for row in rows)
    assert (rows[0]["peak_mib"] is None) == (device == "cpu")
    assert capsys.readouterr().out.count("| kda-cpu") == 4


def test_bench_compares_the_convolution_with_a_copy(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(convolution, "CHANNELS", 16)
    path = tmp_path / "results.json"
    assert main(["bench", "--convolution", "--device", device, "--repeats", "1", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["forward_share"] > 0 and row["backward_share"] > 0 for row in rows] == [True, True]
    assert capsys.readouterr().out.count("%") == 4


def test_bench_compares_attention_with_pytorch(device, tmp_path, monkeypatch):
    monkeypatch.setitem(attention.SHAPES, "cpu", attention.Shape((200,), 2, 1, 64))
    path = tmp_path / "results.json"
    options = f"--attention cpu --device {device} --dtypes bfloat16 --repeats 1 --as-rank 1/4 --json {path}"
    assert main(["bench", *options.split()]) == 0
    rows = {row["implementation"]: row for row in json.loads(path.read_text())["rows"]}
    for name in ("deltarelay", "sdpa flash", "allgather 1/4", "ring 1/4"):
        assert min(rows[name]["forward_ms"], rows[name]["both_ms"]) > 0
    assert attention.Shape((5, 2), 1, 1, 1, window=2).forward_flop() == 4 * (12 + 3)


def test_bench_compares_decoding_with_a_copy(device, tmp_path, monkeypatch):
    monkeypatch.setitem(decoding.SEQUENCES, device, (1,))
    path = tmp_path / "results.json"
    options = f"--decode --device {device} --dtypes bfloat16 --peers --repeats 1"
    assert main(["bench", *options.split(), "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["op"] for row in rows] == ["gdn", "gdn", "kda", "kda", "convolution"]
    assert all(row["pool_ms"] > 0 and row["plain_ms"] > 0 for row in rows)


@pytest.mark.parametrize("option", ["--as-rank 8/8", "--shapes gdn-tiny", "--repeats 0", "--decode --planning"])
def test_bench_refuses_a_bad_option(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *option.split()])
    assert f"argument {option.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["--attention --precompile 8", "--convolution --as-rank 3/8", "--decode --no-fade"])
def test_bench_refuses_an_option_that_its_mode_does_not_read(options, capsys):
    mode, option, *_ = options.split()
    assert main(["bench", *options.split()]) == 2
    assert f"{option} has no effect with {mode}" in capsys.readouterr().err


def test_bench_fails_with_any_row_of_our_attention(monkeypatch):
    monkeypatch.setitem(attention.SHAPES, "cpu", attention.Shape((20,), 1, 1, 8))
    monkeypatch.setattr("deltarelay._context.Context.shard", lambda self, tensor, dim: tensor[:1])
    options = "--attention cpu --device cpu --dtypes float32 --repeats 1 --as-rank 0/1"
    assert main(["bench", *options.split()]) == 1


def test_flags_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--doc", "4"])
    assert "unrecognized arguments: --doc" in capsys.readouterr().err


def test_the_transformers_peer_computes_the_same_thing(rule):
    pytest.importorskip("transformers", "5.17")
    shape = Shape(rule, (70, 30), 1, 2)
    inputs = [tensor.float() for tensor in make_inputs(shape, key_dim=16, value_dim=16)]
    theirs, ours = implementations.transformers(shape)(*inputs), implementations.ours(shape, "cpu")(*inputs)
    assert oracle.relative_error(theirs, ours) < 2e-5
