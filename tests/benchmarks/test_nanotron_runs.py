import csv

from benchmarks.nanotron_runs import Run, predict_runs, scores
from megatron_lite.planner import load_hardware


def test_layouts_are_ranked_only_against_those_of_the_same_job():
    def layouts(job, published, predicted):
        return [Run(job, 1, 1, 1, *speeds) for speeds in zip(published, predicted, strict=True)]

    small = layouts("small", [10, 20, 30, 40, 50], [100, 80, 60, 40, 20])
    large = layouts("large", [1, 2, 3, 4, 5], [10, 8, 6, 4, 2])
    assert scores(small + large) == ["10", "2", "-1.00", "20%", "2.00x"]


def test_every_row_is_predicted_or_counted_as_left_out(tmp_path):
    columns = """status num_layers hidden_size num_heads num_kv_heads vocab_size seq_len tie_word_embeddings mbs
        batch_accum dp tp pp zero_stage ddp_bucket_cap_mb after_pp_fix tok/s/gpu"""
    values = "Success 2 2048 32 32.0 1024 512 True 1 4.0 4 2 2 1 25.0 True 7"
    made_up = dict(zip(columns.split(), values.split(), strict=True))
    with (tmp_path / "runs.csv").open("w") as file:
        writer = csv.DictWriter(file, list(made_up))
        writer.writeheader()
        writer.writerows([made_up, made_up | {"status": "OOM"}, made_up | {"tp": "3"}])
    (run,), left_out = predict_runs(tmp_path / "runs.csv", load_hardware("h100-sxm"))
    assert (run.nodes, run.tp, run.pp, run.published) == (2, 2, 2, 7)
    assert list(left_out.values()) == [1, 1]
