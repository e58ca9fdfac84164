"""--log-norms-interval."""

import numpy as np
import pytest
import torch

from megatron_lite.training import Engine, train
from megatron_lite.training.logs.layer_norms import step_with_norms
from tests import jobs
from tests.jobs import GPT, MOE, ZERO, ZERO_2, ZERO_3, layout
from tests.processes import read_metrics


def from_whole_tensors(flags, dtype):
    """Of one process, and so by nothing that the measuring uses."""
    engine = Engine(jobs.job(flags, dtype=dtype))
    before = engine.weights()
    result = engine.compute_gradients(jobs.batch())
    gradients = engine.gradients()
    engine.apply_gradients(result)
    after = engine.weights()

    def norms(layer):
        names = [name for name in gradients if name.startswith(f"{layer}.")]
        kinds = (after, gradients, {name: after[name] - before[name] for name in names})
        return [float(torch.cat([kind[name].flatten() for name in names]).double().norm()) for kind in kinds]

    return norms, result.grad_norm


def measure(engine):
    return step_with_norms(engine, engine.load_batch(jobs.batch()))[1]


@pytest.mark.parametrize(
    ("model", "placing", "world_size"),
    [
        (f"{GPT} --mtp-num-layers 1", f"{layout(pp=2)} {ZERO}", 4),
        (f"{GPT} --freeze *.key.* embedding.position*", layout(tp=2, sp=True), 4),
        (f"{GPT} --optimizer sgd", f"{ZERO_2} {layout(cp=2)} --num-distributed-optimizer-instances 2", 4),
        (f"{MOE} --optimizer muon", f"{layout(ep=2)} {ZERO_3} --optimizer-cpu-offload", 2),
    ],
    ids=["tied across stages, ZeRO-1", "frozen parts, TP, DP", "hybrid ZeRO-2", "Muon, EP, ZeRO-3, offload"],
)
def test_every_layout_gives_the_norms_of_the_whole_tensors(model, placing, world_size):
    model += " --num-layers 2 --clip-grad 0.1"
    expected, grad_norm = from_whole_tensors(model, "float64")
    for layers in jobs.on_engines(jobs.job(model, placing), measure, world_size):
        assert list(layers)[:3] == ["embedding", "decoder.layers.0", "decoder.layers.1"]
        assert np.linalg.norm([norms.gradient for norms in layers.values()]) == pytest.approx(grad_norm, rel=1e-9)
        for layer, norms in layers.items():
            assert list(norms) == pytest.approx(expected(layer), rel=1e-9), layer


def test_in_16_bits_they_are_of_the_offloaded_masters_and_without_the_loss_scale():
    model = f"{GPT} --num-layers 1 --fp16 --loss-scale 64"
    expected, _ = from_whole_tensors(model, None)
    for layer, norms in measure(Engine(jobs.job(model, "--optimizer-cpu-offload", dtype=None))).items():
        assert list(norms) == pytest.approx(expected(layer), rel=1e-5), layer


def test_a_run_records_them_at_its_interval_and_trains_the_same(tmp_path):
    flags = f"{GPT} --num-layers 1 --mock-data --train-iters 5 --peak-tflops 1"
    watched = train(f"{flags} --log-norms-interval 2 --metrics-file {tmp_path}/metrics")
    records = read_metrics(tmp_path / "metrics", "update_norm/decoder.layers.0")
    assert [record["iteration"] for record in records] == [2, 4]
    torch.testing.assert_close(watched.weights(), train(flags).weights(), rtol=0, atol=0)
