"""`make benchmark-cuda`, without its peers: how it counts, and that it runs."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from benchmarks.cuda import __main__ as command
from benchmarks.cuda.activities import Launch, Transfer
from benchmarks.cuda.jobs import Contender, Job
from benchmarks.workloads import WORKLOADS
from null_gpu.peers import join
from null_gpu.processes import run_as
from null_gpu.role import Role


def work_of(call):
    """Bytes and FLOPs, by kind."""
    from benchmarks.cuda.recorder import record

    call()
    totals = {}
    for launch in record(call):
        if isinstance(launch, Launch):
            nbytes, flops = totals.get(launch.work.kind, (0, 0))
            totals[launch.work.kind] = (round(nbytes + launch.work.nbytes), round(flops + launch.work.flops))
    return totals


def work_of_calls():
    from megatron_lite.kernels import triton_backend

    x = torch.empty(256, 128, device="cuda", dtype=torch.bfloat16)
    total = torch.empty(256, 256, device="cuda")
    rows = torch.zeros(8, device="cuda", dtype=torch.int64)
    heads = torch.empty(1, 2, 256, 64, device="cuda", dtype=torch.bfloat16)
    doubled_half = torch.compile(lambda x: x[:, :64] * 2)

    def attend(backend):
        with sdpa_kernel(backend):
            F.scaled_dot_product_attention(heads, heads.clone(), heads.clone(), is_causal=True)

    def attend_in_window():
        bounds = torch.zeros(2, device="cuda", dtype=torch.int32)
        packed = heads[0].transpose(0, 1)
        varlen_attn(packed, packed, packed, bounds, bounds, 256, 256, window_size=(64, 0))

    return {
        "window": work_of(attend_in_window),
        "slice and broadcast": work_of(lambda: x[:, :64] + x[:1, :64].expand(256, 64)),
        "in place": work_of(lambda: x.mul_(2)),
        "overwrite": work_of(lambda: total[:, :128].copy_(x)),
        "lookup": work_of(lambda: F.embedding(rows, x)),
        "inductor": work_of(lambda: doubled_half(x)),
        "triton": work_of(lambda: triton_backend.activation_forward(x, "silu", True)),
        "gemm": work_of(lambda: x @ x.t()),
        "gemm that copies": work_of(lambda: x[:, ::2] @ x[:, :64].t()),
        "cudnn": work_of(lambda: attend(SDPBackend.CUDNN_ATTENTION)),
        "flash": work_of(lambda: attend(SDPBackend.FLASH_ATTENTION)),
    }


def test_every_kind_of_launch_counts_the_elements_that_it_touches():
    work = run_as(Role(), work_of_calls)
    whole = 256 * 128 * 2
    assert work["slice and broadcast"] == {"memory": (whole + 64 * 2, 0)}
    assert work["in place"] == {"memory": (2 * whole, 0)}
    assert work["overwrite"] == {"memory": (3 * whole, 0)}
    assert work["lookup"] == {"memory": (2 * 8 * 128 * 2 + 8 * 8, 0)}
    assert work["inductor"] == {"memory": (whole, 0)}
    assert work["triton"] == {"memory": (whole + whole / 2, 0)}
    assert work["gemm"] == {"gemm": (4 * whole, 2 * 256 * 128 * 256)}
    assert work["gemm that copies"] == {"memory": (whole, 0), "gemm": (3 * whole, 2 * 256 * 64 * 256)}
    for kernel in ("cudnn", "flash"):
        assert work[kernel][f"{kernel}_attention"][1] == 2 * (4 * 256 * 256 * 64) / 2
    assert work["window"]["flash_attention"][1] == 2 * 4 * 64 * (256**2 - 192**2) / 2


def transfers_on_two_nodes():
    from benchmarks.cuda.recorder import record

    join(0, 16)
    node = dist.new_group(list(range(8)))
    pair = dist.new_group([0, 8])
    x = torch.empty(1024, device="cuda")

    def communicate():
        dist.all_reduce(x, group=node)
        dist.all_reduce(x, group=pair)
        dist.all_reduce(x)
        dist.all_to_all_single(x.new_empty(8 * 16), x, [16] * 8, [128] * 8, group=node)

    communicate()
    return [activity[1:] for activity in record(communicate) if isinstance(activity, Transfer)]


def flops_inside_a_custom_operator():
    @torch.library.custom_op("tests::product", mutates_args=())
    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.matmul(F.linear(x, weight), weight)

    x, weight = (torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in [(8, 2, 32), (64, 32)])
    return work_of(lambda: product(x, weight))["gemm"][1]


def test_gemms_inside_a_custom_operator_are_priced():
    assert run_as(Role(), flops_inside_a_custom_operator) == 2 * (2 * 16 * 32 * 64)


def test_transfers_count_the_bytes_on_the_wire_and_the_ports_that_carry_them():
    assert run_as(Role(), transfers_on_two_nodes) == [(7168, 7168, 0), (4096, 4096, 1), (7680, 7680, 8), (3584, 448, 0)]


def test_the_benchmark_measures_ours_and_goes_on_past_contenders_that_cannot_run(monkeypatch, tmp_path, capsys):
    layout = "--bf16 --train-iters 9999 --num-layers 4 --tensor-model-parallel-size 2 --global-batch-size 4"
    contenders = (
        Contender(name="absent", module="ours", packages=("no-such-peer",)),
        Contender(name="broken", module="ours", flags="--num-attention-heads 7"),
        Contender(name="ours", module="ours"),
    )
    job = Job(title="Small", flags=f"{WORKLOADS['reference']} {layout}", ranks=2, contenders=contenders)
    monkeypatch.setattr(command, "JOBS", {"small": job})

    assert command.main(["--seconds", "0.1", "--json", str(tmp_path / "results.json")]) == 1

    results = json.loads((tmp_path / "results.json").read_text())["jobs"]["small"]["contenders"]
    assert "no-such-peer is not installed" in results["absent"]["error"]
    assert "heads" in results["broken"]["error"]
    ours = results["ours"]
    assert ours["warnings"] == []
    assert ours["timed_steps"] >= 3
    tokens = 2 * 256
    weights = 512 * (1024 + 512 + 3 * 1408) / 2
    assert ours["layer"]["gemm_tflop"] * 1e12 == pytest.approx(6 * tokens * weights)
    assert ours["layer"]["attention_tflop"] * 1e12 == pytest.approx(7 * tokens * 256 * 512 / 2)
    # Two all-reduces in each direction. Between two ranks, each sends its size.
    assert ours["layer"]["nccl_sent_gb"] * 1e9 == pytest.approx(4 * tokens * 512 * 2)
    assert "GPU ms (model)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--jobs moe --contenders megatron-core", "Choose from: ours, torchtitan"),
        ("--seconds 0", "above 0"),
        ("--other-checkout nowhere", "no checkout"),
        ("--json nowhere/results.json", "a folder that exists"),
    ],
)
def test_a_mistake_is_refused_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())
    assert message in capsys.readouterr().err
