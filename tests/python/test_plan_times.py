"""How the predicted times of attention and of a step follow the split, the links and the model."""

import pytest

from deltarelay._cli.main import main
from plans import KIMI, QWEN_9B, attention, links, parts, qwen, step

SIZES = (32, 8, 128, 128)
LATENT = (32, 32, 192, 128)
KEY_BYTES = 8 * 256 * 2
FREE = links(0, 1e30)


def both(forecast):
    return forecast.forward_seconds + forecast.backward_seconds


@pytest.mark.parametrize(("method", "degree"), [("allgather", 1), ("ring", 1), ("ring", 4), ("allgather", 8)])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_on_free_links_ranks_share_attention_s_time(method, degree, layout):
    split = attention([2**20], SIZES, 8, method, degree, layout=layout, costs=FREE)
    assert 1 <= 8 * both(split) / both(attention([2**20], SIZES)) <= 1.1


def test_whole_documents_never_wait():
    split = attention([4096] * 8, SIZES, 8, costs=links(1, 1))
    assert (both(split), split.waiting_seconds) == (both(attention([4096], SIZES)), 0)


def test_keys_travel_beside_the_kernels_and_the_last_gradients_after_them():
    def window_on(costs):
        return attention([2**17], SIZES, 2, "allgather", window=100, costs=costs)

    free, quick, slow = (window_on(costs) for costs in (FREE, links(1e-4, 1e30), links(0, 100 * KEY_BYTES)))
    assert quick.forward_seconds == pytest.approx(free.forward_seconds)
    assert quick.backward_seconds == pytest.approx(free.backward_seconds + 1e-4)
    # The keys take a second, and their gradients in float32 two.
    assert (slow.forward_seconds, slow.backward_seconds) == pytest.approx((1, 3), abs=1e-3)
    assert slow.waiting_seconds == pytest.approx(4 - both(free), abs=1e-3)


def test_a_ring_pays_a_latency_in_each_round():
    ring, gathered = (
        attention([8 * 64], SIZES, 8, method, layout="zigzag", costs=links(1, 1e30)) for method in ("ring", "allgather")
    )
    assert (ring.forward_seconds, gathered.forward_seconds) == pytest.approx((7, 1), abs=0.01)


def test_ulysses_waits_for_all_of_its_trades():
    split = attention([2**14], SIZES, 2, degree=2, costs=links(0, 1e9))
    kernels = attention([2**14], SIZES).forward_seconds / 2
    assert split.forward_seconds == pytest.approx(kernels + split.forward_bytes / 2 / 1e9)


def test_only_links_between_nodes_take_their_rate():
    costs = links(0, 1e30)
    costs.between_nodes.bytes_per_second = 1e6
    inside, across = (attention([2**16], SIZES, ranks, costs=costs).waiting_seconds for ranks in (8, 16))
    assert inside < 0.01 < 1 < across


def test_latent_keys_move_less_and_cost_their_expansion():
    plain, latent = (
        attention([2**18], LATENT, 8, "ring", layout="zigzag", costs=FREE, latent=each) for each in (None, (512, 64))
    )
    assert plain.forward_bytes * 576 == latent.forward_bytes * 10240
    assert plain.backward_bytes * 576 == latent.backward_bytes * 10240
    assert plain.key_bytes == latent.key_bytes
    assert 1 < latent.forward_seconds / plain.forward_seconds < 1.05


def test_a_step_sends_latent_keys():
    costs = links(0, 1e9)
    layer = attention([2**18], LATENT, 8, costs=costs, latent=(512, 64))
    split = parts(KIMI, [2**18], 8, costs=costs)
    assert split["attention"] + split["attention's waiting"] == pytest.approx(both(layer))
    assert parts(KIMI, [2**18])["attention"] == pytest.approx(both(attention([2**18], LATENT)))


def test_a_sliding_layer_sees_its_window():
    experts = {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    }
    config = qwen(model_type="lara_mini", num_hidden_layers=5, sliding_window=512, **experts)
    layer = attention([2**16], (16, 4, 256, 256), window=511)
    assert parts(config, [2**16])["sliding attention"] == pytest.approx(2 * both(layer))


@pytest.mark.parametrize(
    ("lengths", "costs", "slowest"),
    [
        ([2**20], None, "attention"),
        ([4096] * 256, None, "matrix products"),
        ([4096] * 8, links(0, 1e9), "gradients' reduction"),
        ([2**18], links(0, 1e9), "attention's waiting"),
    ],
)
def test_the_parts_add_up_and_the_slowest_is_named(lengths, costs, slowest):
    forecast = step(qwen(), lengths, 8, costs=costs)
    assert forecast.seconds == pytest.approx(sum(part.seconds for part in forecast.parts))
    assert forecast.slowest.name == slowest


def test_only_cut_documents_pass_states():
    assert parts(qwen(), [4096] * 8, 8)["state passing"] == 0
    # In each of 24 layers and both passes, a state and a halo.
    assert parts(qwen(), [4096], 2, costs=links(1, 1e30))["state passing"] == pytest.approx(24 * 2 * 2, rel=1e-3)


def test_gradients_are_reduced_unless_the_weights_are_frozen():
    costs, size = links(0, 1e9), 2 * step(qwen(), [8]).parameters
    assert parts(qwen(), [8], 8, costs=costs)["gradients' reduction"] == pytest.approx(2 * 7 / 8 * size / 1e9)
    assert parts(qwen(), [8], 8, costs=costs, frozen=True)["gradients' reduction"] == 0


def test_checkpointing_changes_only_the_recomputation():
    none, sliced, whole = (parts(qwen(), [2**18], checkpointing=each) for each in ("none", "low_memory", "layers"))
    assert none.pop("recomputation") < sliced.pop("recomputation") < whole.pop("recomputation")
    assert none == sliced == whole


def test_plan_labels_the_prediction_and_its_links(capsys):
    assert main(["plan", "--model", str(QWEN_9B), "--between", "7", "12.5", "--ranks-per-node", "4"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("A prediction, not a measurement")
    assert "assumed: 10 us and 200 GB/s inside nodes of 4, and 7 us and 12.5 GB/s between them" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model CONFIG --heads 32", "--heads has no effect with --model"),
        ("--model CONFIG --documents 0", "a step must have tokens"),
        ("--model CONFIG --ranks 6 --ulysses-degree 3", "ulysses_degree must divide the 16 heads, got 3"),
        ("--attention --frozen", "must come with --model"),
        ("--latent 512 64", "must come with --attention"),
        ("--attention --latent 512 128", "must be less than its 128 values, got 128"),
    ],
)
def test_plan_refuses_options_that_do_not_fit(options, message, capsys):
    assert main(["plan", *(str(QWEN_9B) if word == "CONFIG" else word for word in options.split())]) == 2
    assert message in capsys.readouterr().err
