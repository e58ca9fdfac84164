"""How well the planner ranks runs that none of its constants was fitted to: the Ultra-Scale Playbook's.

They are nanotron's, on H100s. Another framework's times are not ours, so the order counts for more than the error.
"""

from __future__ import annotations

import csv
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import correlation, median
from typing import NamedTuple

from megatron_lite.config import parse_job
from megatron_lite.display import format_table
from megatron_lite.errors import ConfigError
from megatron_lite.planner import Hardware, predict
from megatron_lite.planner.parameters import Inventory

# The table leaves these out. They are from nanotron's script for the sweep, by hidden size.
_FFN_SIZES = {"2048": 8192, "3072": 8192, "4096": 14336, "8192": 28672, "16384": 53248}
_FEWEST_TO_RANK = 5


class Run(NamedTuple):
    """Runs with the same `job` differ only in their layout. Speeds are in tokens a second on each GPU."""

    job: tuple[str, int, int]
    nodes: int
    tp: int
    pp: int
    published: float
    predicted: float
    after_pp_fix: bool = True


_SUBSETS: dict[str, Callable[[Run], bool]] = {
    "all": lambda run: True,
    "1 to 8 nodes, no pipeline": lambda run: run.nodes <= 8 and run.pp == 1,
    "1 to 8 nodes, pipeline": lambda run: run.nodes <= 8 and run.pp > 1,
    "16 to 64 nodes, no pipeline": lambda run: run.nodes > 8 and run.pp == 1,
    "16 to 64 nodes, pipeline": lambda run: run.nodes > 8 and run.pp > 1,
    "TP across nodes": lambda run: run.tp > 8,
    "pipeline, before nanotron's fix": lambda run: run.pp > 1 and not run.after_pp_fix,
    "1 to 8 nodes, pipeline, after it": lambda run: run.nodes <= 8 and run.pp > 1 and run.after_pp_fix,
    "16 to 64 nodes, pipeline, after it": lambda run: run.nodes > 8 and run.pp > 1 and run.after_pp_fix,
}


def _model_flags(row: dict[str, str]) -> str:
    flags = f"""--num-layers {row["num_layers"]} --hidden-size {row["hidden_size"]}
        --ffn-hidden-size {_FFN_SIZES[row["hidden_size"]]} --num-attention-heads {row["num_heads"]}
        --group-query-attention --num-query-groups {int(float(row["num_kv_heads"]))} --vocab-size {row["vocab_size"]}
        --seq-length {row["seq_len"]} --max-position-embeddings {row["seq_len"]} --bf16 --swiglu --disable-bias-linear
        --normalization RMSNorm --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0"""
    if row["tie_word_embeddings"] == "False":
        flags += " --untie-embeddings-and-output-weights"
    return flags


def _layout_flags(row: dict[str, str]) -> str:
    batch = int(row["mbs"]) * int(float(row["batch_accum"])) * int(row["dp"])
    bucket_elements = int(float(row["ddp_bucket_cap_mb"]) * 2**20 / 2)
    flags = f"""--tensor-model-parallel-size {row["tp"]} --sequence-parallel --pipeline-model-parallel-size {row["pp"]}
        --micro-batch-size {row["mbs"]} --global-batch-size {batch} --ddp-bucket-size {bucket_elements}"""
    if row["zero_stage"] == "1":  # With fp32 gradients, nanotron's ZeRO-1 sends nothing behind compute.
        flags += " --use-distributed-optimizer --no-overlap-grad-reduce --no-overlap-param-gather"
    return flags


def predict_runs(table: Path, hardware: Hardware) -> tuple[list[Run], Counter[str]]:
    """Each run of the table that finished, and a count of those left out, by the reason."""
    runs = []
    left_out = Counter[str]()
    inventories: dict[str, Inventory] = {}
    with table.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        if row["status"] != "Success":
            left_out["did not finish"] += 1
            continue
        model = _model_flags(row)
        job = parse_job(f"{model} {_layout_flags(row)}".split()).job
        gpus = int(row["dp"]) * int(row["tp"]) * int(row["pp"])
        if model not in inventories:
            inventories[model] = Inventory(job.model)
        try:
            plan = predict(job, gpus, hardware, inventories[model])
        except ConfigError:
            left_out["have a layout that training refuses"] += 1
            continue
        tokens = int(row["seq_len"]) * (job.training.global_batch_size or 0)
        run = Run(
            job=(model, gpus, tokens),
            nodes=-(-gpus // hardware.ranks_per_node),
            tp=plan.layout.tp,
            pp=plan.layout.pp,
            published=float(row["tok/s/gpu"]),
            predicted=tokens / gpus / plan.iteration_time,
            after_pp_fix=row["after_pp_fix"] == "True",
        )
        runs.append(run)
    return runs, left_out


def _ranks(values: Sequence[float]) -> list[float]:
    """Equal values share the mean of their places."""
    return [sum(other < value for other in values) + values.count(value) / 2 for value in values]


def scores(runs: Sequence[Run]) -> list[str]:
    """Medians over the jobs, since to rank a small model above a large one takes no planner."""
    by_job = defaultdict(list)
    for run in runs:
        by_job[run.job].append(run)
    jobs = [layouts for layouts in by_job.values() if len(layouts) >= _FEWEST_TO_RANK]
    if not jobs:
        return [str(len(runs)), "0", "", "", ""]
    correlations = []
    first_choices = []
    for layouts in jobs:
        published = [run.published for run in layouts]
        correlations.append(correlation(_ranks(published), _ranks([run.predicted for run in layouts])))
        first_choices.append(max(layouts, key=lambda run: run.predicted).published / max(published))
    too_fast = median(run.predicted / run.published for run in runs)
    medians = [f"{median(correlations):.2f}", f"{median(first_choices):.0%}", f"{too_fast:.2f}x"]
    return [str(len(runs)), str(len(jobs)), *medians]


def print_scores(runs: Sequence[Run], left_out: Counter[str]) -> None:
    rows = [["runs", "count", "jobs", "rank correlation", "first choice / best", "predicted / published speed"]]
    for name, belongs in _SUBSETS.items():
        rows.append([name, *scores(list(filter(belongs, runs)))])
    print("\n".join(format_table(rows)))
    for reason, count in left_out.items():
        print(f"Left out: {count:,} that {reason}.")
