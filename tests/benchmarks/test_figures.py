"""From recordings to the table."""

import pytest

from benchmarks.cuda import report
from benchmarks.cuda.activities import Launch, Transfer, Work
from benchmarks.cuda.cost_model import CostModel
from benchmarks.cuda.figures import figures
from benchmarks.cuda.messages import Ready, Recording, Size, per_layer

GIB = 2**30
SIZES = [Size(10, 2), Size(10, 1), Size(2, 2), Size(2, 1)]


def test_a_layers_figure_leaves_out_the_head_and_the_update():
    values = {Size(n, m): 7 * n * m + 100 * n + 30 * m + 1000 for n, m in SIZES}
    assert per_layer(values) == 7


def recording(size):
    layer = [Launch(0, "norm", Work("memory", 1e9)), Launch(0, "Gemm", Work("gemm", 5e9, 1e12)), Transfer(0, 1e8, 1e8)]
    step = layer * size.layers * size.micro_batches + [Launch(0, "mystery", None)]
    return Recording(step, step, sum(isinstance(activity, Launch) for activity in step))


def result(reserved_gib=10, bubble=0.0):
    ready = Ready(SIZES, 9 * GIB, reserved_gib * GIB, 79 * GIB, bubble)
    seconds = {size: [size.layers * size.micro_batches * share for share in (0.1, 0.2, 9)] for size in SIZES}
    return figures(ready, {size: recording(size) for size in SIZES}, seconds, CostModel())


def test_figures_keep_gemms_apart_and_take_the_median_time():
    layer, step = result()["layer"], result()["step"]
    assert (layer["launches"], layer["moved_gb"], layer["gemm_tflop"]) == (2, 1, 1)
    assert (layer["host_ms"], layer["least_host_ms"]) == pytest.approx((200, 100))
    assert (step["nccl_sent_gb"], step["model_exposed_share"], step["model_step_ms"]) == pytest.approx((2, 1, 4000))


def test_a_pipelines_bubble_lengthens_the_modelled_step():
    assert result(bubble=0.5)["step"]["model_gpu_ms"] == pytest.approx(1.5 * result()["step"]["model_gpu_ms"])


def test_the_report_says_what_is_a_model_what_does_not_fit_and_what_is_unknown():
    contenders = {"large": result(reserved_gib=77) | {"unequal": ""}, "absent": {"error": "Traceback\nnot installed"}}
    text = report.job_report("job", {"title": "A job", "contenders": contenders, "host_ratios": []})
    assert "GPU ms (model)" in text
    assert "9.0 / 77.0: does not fit" in text
    assert "1 of mystery" in text
    assert "Noisy, large" in text
    assert "absent was NOT MEASURED: not installed" in text
