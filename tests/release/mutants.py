"""Plants plausible bugs in a copy of the package, one at a time, and checks that the tests catch each.

python -m tests.release.mutants [--check] [WORD...]
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import cache_from_source
from pathlib import Path

ROOT = Path(__file__).parents[2]
GRADIENTS, RESUME = "training/test_gradients.py", "training/test_resume.py"
SURVIVING, LAYERS, MOE = "training/test_surviving.py", "tensor_parallel/test_layers.py", "transformer/test_moe.py"
GPT_OSS = "models/test_gpt_oss.py"
MLA, DEEPSEEK = "transformer/test_latent_attention.py", "convert/huggingface/test_deepseek.py"
MTP = "models/test_mtp.py"
DELTA_NET = "transformer/test_gated_delta_net.py"
SHARDING = "training/test_sharding.py"
OFFLOAD = "training/test_offload.py"
MUON = "optim/test_muon.py"
CP_TYPES = "transformer/test_cp_comm_type.py"
PHASES = "release/test_frozen_kinds.py"
JOINED = "training/test_phases.py::test_joined_samples_keep_true_labels_and_whole_windows_are_one_stretch"
SPIKES = "training/test_spike_guard.py"
OBJECTIVE = "training/test_objective.py"
PACKING = "training/test_rollouts.py::test_packing_keeps_each_sample_whole_in_rows_that_are_even_and_within_the_budget"
INDEX = "checkpoint/test_index.py"
LEASE = "storage/test_lease.py"
CHAT_CACHE = "data/chat/test_cache.py"
FP8 = "kernels/test_fp8_operands.py"

# By name: the file, the right code, the wrong code, and the tests that should fail.
MUTANTS = {
    "no TP sum of partial gradients": (
        "layout/spec.py",
        "axes = (self.tensor_axis, *axes)",
        "pass",
        GRADIENTS,
    ),
    "no sum of tied gradients": ("layout/spec.py", 'axes = (*axes, "ends")', "pass", GRADIENTS),
    "no wait for the input gradient": ("tensor_parallel/matmul.py", "        reducing.wait()\n", "", LAYERS),
    "no wait for a pipeline receive": ("pipeline/executor.py", "        work.wait()\n", "", GRADIENTS),
    "no wait for gathered weights": ("engine/rank.py", "optimizer.wait_for(params))", "None)", GRADIENTS),
    "a mean of means": (
        "engine/passes.py",
        "        replicas.all_reduce(targets)\n",
        "",
        GRADIENTS,
    ),
    "MLA's latents miss their sum over TP": (
        "transformer/mixers/latent_attention.py",
        "        down = share(down, self.tp_group)\n",
        "        down = share(down, self.tp_group) if self.sequence_parallel else down\n",
        MLA,
    ),
    "MLA's latent norms miss their sum over TP": (
        "transformer/mixers/latent_attention.py",
        "partial=is_split",
        "partial=self.sequence_parallel",
        MLA,
    ),
    "MLA's down projection is summed twice": (
        "tensor_parallel/local_linear.py",
        "partial=self.sequence_parallel",
        "partial=not self.shares_input_gradient",
        MLA,
    ),
    "MLA's groups are always scored by two": (
        "transformer/moe/router.py",
        "scored_by=limit.scored_by",
        "scored_by=2",
        MLA,
    ),
    "FP8 blocks are counted from the region": (
        "convert/huggingface/quantized/block_fp8.py",
        'torch.arange(box.start[dim], box.stop[dim], device="cpu") // side - first[dim]',
        'torch.arange(box.shape[dim], device="cpu") // side',
        DEEPSEEK,
    ),
    "MTP looks into the next document": (
        "engine/lookahead.py",
        "inside &= numbers[:, later] == numbers[:, None]",
        "pass",
        MTP,
    ),
    "MTP counts one rank's targets": (
        "engine/passes.py",
        'self._context.group("cp", "dp").all_reduce(targets)',
        "pass",
        MTP,
    ),
    "MTP's copy of the embedding drifts": ("models/gpt.py", "tied_across_stages=True", "tied_across_stages=False", MTP),
    "MTP's norms miss their sum under SP": ("models/mtp.py", "partial=self._sequence_parallel", "partial=False", MTP),
    "MTP misses the loss scale": ("engine/passes.py", "depth_weight = self._loss_scale * ", "depth_weight = ", MTP),
    "replicas count twice in the norm": ("optim/optimizer.py", "if bucket.primary\n", "if True\n", GRADIENTS),
    "no clipping": ("engine/rank.py", ".clamp(min=1) if limit", ".clamp(min=1, max=1) if limit", "optim"),
    "norms decay": ("optim/buckets.py", "len(spec.parts[0].shape) > 1", "True", "optim"),
    "a skipped step counts for Adam": ("optim/optimizer.py", "self.steps += ~skip", "self.steps += 1", "optim"),
    "smoothing over a shard": (
        "tensor_parallel/cross_entropy.py",
        "self.smoothing / self.size * total",
        "self.smoothing / self.width * total",
        LAYERS,
    ),
    "padding enters the loss": (
        "tensor_parallel/cross_entropy.py",
        "min(max(self.size - start, 0), self.width)",
        "self.width",
        LAYERS,
    ),
    "the same dropout in every step": (
        "engine/rank.py",
        '"step", self.iteration)',
        '"step", 0)',
        "training/test_gradients.py training/test_library.py",
    ),
    "local rows in dropout": (
        "transformer/frame.py",
        "self.first_sample, self.first_sample + self.batch_size",
        "0, self.batch_size",
        GRADIENTS,
    ),
    "router counts without their sum": (
        "transformer/moe/router.py",
        "            self.sequence_group.all_reduce(counts)\n",
        "",
        MOE,
    ),
    "the router's bias moves the wrong way": (
        "transformer/moe/router.py",
        "self.expert_bias += ",
        "self.expert_bias -= ",
        MOE,
    ),
    "every slice adds an expert's bias": (
        "transformer/moe/experts.py",
        "bias = bias * 0",
        "bias = bias * 1",
        f"{GRADIENTS} {MOE}",
    ),
    "late keys in the wrong order": (
        "transformer/context_parallel.py",
        "rank.flip(0)",
        "rank",
        "kernels/test_attention_parallel.py",
    ),
    "earlier ranks' late keys are seen": (
        "kernels/attention/zigzag.py",
        "gathered[: rank * run, 0]",
        "gathered[: rank * run, 1]",
        "kernels/test_attention_parallel.py",
    ),
    "a wrong attention scale": (
        "architecture/mup.py",
        "head_size**-0.5",
        "head_size**-1",
        "models/test_against_transformers.py",
    ),
    "resume is a sample off": (
        "engine/rank.py",
        "= metadata.consumed_samples\n",
        "= metadata.consumed_samples - 1\n",
        RESUME,
    ),
    "resume forgets Adam's step": ("engine/rank.py", 'fill_(stored["steps"])', "fill_(0)", RESUME),
    "resume forgets the loss scale": (
        "engine/rank.py",
        'if self._loss_scale.dynamic and stored["loss_scale"]:',
        "if False:",
        RESUME,
    ),
    "added weights start at zero": (
        "resolution/resolve.py",
        "bool(job.checkpoint.add_weights) and not start.under_way",
        "False",
        "training/test_add_weights.py",
    ),
    "every epoch of a user's data has one order": (
        "training/own_data.py",
        "derive_key(self.key, epoch)",
        "self.key",
        "training/test_custom_run.py",
    ),
    "gpt-oss: no TP sum for the router's bias": (
        "transformer/moe/router.py",
        "ParamSpec((offsets,), partial=scope.context.layout.tp > 1)",
        "ParamSpec((offsets,))",
        GPT_OSS,
    ),
    "gpt-oss: every ETP rank adds the experts' bias": (
        "transformer/moe/experts.py",
        "bias = bias * 0",
        "pass",
        GPT_OSS,
    ),
    "gpt-oss: backward does not see the sinks": (
        "kernels/attention/sinks.py",
        "lse.copy_(torch.logaddexp(lse, sinks.to(lse.dtype)))",
        "pass",
        "kernels/test_attention_variants.py",
    ),
    "gpt-oss: gate and up do not alternate": (
        "convert/huggingface/families/gpt_oss.py",
        "alternating = part[1] > 1",
        "alternating = False",
        GPT_OSS,
    ),
    "gpt-oss: YaRN's ramp is always rounded": (
        "architecture/rotary.py",
        "if model.yarn_correction_range_round_to_int:",
        "if True:",
        GPT_OSS,
    ),
    "delta net: no TP sum of the shared norm's gradient without SP": (
        "transformer/mixers/gated_delta_net.py",
        "partial=tp > 1",
        "partial=self.sequence_parallel",
        DELTA_NET,
    ),
    "delta net: headwise CP leaves the runs in the ranks' order": (
        "transformer/mixers/delta_recurrence.py",
        "reorder_runs(_exchange(by_rank, group).flatten(0, 1), ranks, to_ranks=False)",
        "_exchange(by_rank, group).flatten(0, 1)",
        DELTA_NET,
    ),
    "delta net: chunkwise CP forgets the runs before the last": (
        "transformer/mixers/delta_recurrence.py",
        "constant + factor @ states[-1]",
        "constant",
        DELTA_NET,
    ),
    "delta net: the convolution crosses documents": (
        "transformer/mixers/delta_recurrence.py",
        "causal_convolution(qkv, self.taps, documents=documents)",
        "causal_convolution(qkv, self.taps)",
        "convert/huggingface/test_qwen_hybrids.py",
    ),
    "no checksum on reading": (
        "checkpoint/reader.py",
        "if checksum(memory) != chunk.checksum:",
        "if False:",
        "checkpoint/test_damage.py",
    ),
    "a background save of live tensors": (
        "checkpoint/saver.py",
        "self._copy_to_host(list(shards))",
        "list(shards)",
        SURVIVING,
    ),
    "pruning keeps one too few": ("checkpoint/folders.py", "[:-keep]", "[: -keep + 1 or -1]", SURVIVING),
    "a shift without its sum": (
        "quantization/wrappers.py",
        "                self._group.all_reduce(term)\n",
        "                pass\n",
        "quantization/test_wrappers.py",
    ),
    "smoothing misses the router": (
        "quantization/sites.py",
        "for reader in self.readers:\n            weights.scale(",
        'for reader in [r for r in self.readers if "router" not in r]:\n            weights.scale(',
        "quantization/test_wrappers.py",
    ),
    "a planned module drops a gradient's sum": (
        "planner/module/execution.py",
        "tensor if axis in wanted else autograd.copy_to(tensor, self._groups[axis])",
        "tensor",
        "planner/test_module.py",
    ),
    "ZeRO-2: a later micro-batch replaces the sum": (
        "optim/layer_bucket.py",
        "self.owned_gradients.add_(arrival)",
        "self.owned_gradients.copy_(arrival)",
        SHARDING,
    ),
    "ZeRO-2: a step begins with the last one's sum": (
        "optim/layer_bucket.py",
        "        self.finish_reduction()\n        self._has_sum = False\n",
        "        self.finish_reduction()\n",
        SHARDING,
    ),
    "ZeRO-3: no wait for a layer's weights": (
        "optim/residency.py",
        "if other not in wanted)])\n        unit.wait()\n",
        "if other not in wanted)])\n",
        SHARDING,
    ),
    "ZeRO-3: recomputed layers stay whole": (
        "optim/residency.py",
        "if unit is not self._differentiating]",
        "]",
        f"{SHARDING}::test_two_layers_are_whole_at_a_time_and_none_between_steps",
    ),
    "ZeRO-3: a 16-bit share is kept beside the masters": (
        "optim/layer_bucket.py",
        "self.gradient_dtype if self.trains and self._holds_masters else self.kind.dtype",
        "self.kind.dtype",
        f"{SHARDING}::test_a_share_of_16_bit_weights_is_its_own_master_copy",
    ),
    "offload: the weights miss their update": ("optim/offload.py", "piece.weights.copy_(master)", "pass", OFFLOAD),
    "offload: no wait for the last piece to leave": ("optim/offload.py", "        leaving.wait()\n", "", OFFLOAD),
    "offload: a view comes back at its storage's start": (
        "transformer/offload.py",
        "tensor.storage_offset(), tensor.shape",
        "0, tensor.shape",
        f"{OFFLOAD}::test_offloaded_activations_match_one_process",
    ),
    "Muon: the scale takes inputs for outputs": (
        "optim/rules/muon.py",
        "max(1, outputs / inputs)",
        "max(1, inputs / outputs)",
        MUON,
    ),
    "Muon: steps beyond the table repeat its last row": (
        "optim/rules/muon.py",
        "index % len(table)",
        "min(index, len(table) - 1)",
        f"{MUON}::test_a_matrix_with_no_gradient_stays_and_further_steps_start_the_table_again",
    ),
    "Muon: other instances miss the direction": (
        "optim/matrices.py",
        "        bucket.replicas.broadcast(share)\n",
        "",
        MUON,
    ),
    "Muon: an idle expert divides by zero": (
        "optim/rules/muon.py",
        "norms.clamp_(min=_SMALLEST_NORM)",
        "norms",
        f"{MUON}::test_a_matrix_with_no_gradient_stays_and_further_steps_start_the_table_again",
    ),
    "V schedule: the last weight passes are lost": (
        "schedule/orders.py",
        "[weight_up] * rank + [weight_down] * rank",
        "[weight_up] * rank",
        "schedule/test_generators.py",
    ),
    "V schedule: evaluation runs a stage at a time": (
        "schedule/placement.py",
        "action.stage + 2 * action.microbatch",
        "action.stage",
        "schedule/test_generators.py::test_an_evaluation_on_the_v_has_no_more_microbatches_under_way_than_ranks",
    ),
    "ring CP: the shards go round the other way": (
        "transformer/context_parallel.py",
        "(self.rank + 1) % self.ranks)]\n        receives = [(received, (self.rank - 1)",
        "(self.rank - 1) % self.ranks)]\n        receives = [(received, (self.rank + 1)",
        CP_TYPES,
    ),
    "ring CP: a window's edge has its logsumexp unflipped": (
        "kernels/attention/ring.py",
        "tile_lse.flip(2) if tile.is_edge else tile_lse",
        "tile_lse",
        CP_TYPES,
    ),
    "ring CP: gradients travel in 16 bits": (
        "kernels/attention/ring.py",
        "v.numel(), dtype=precise)",
        "v.numel())",
        f"{CP_TYPES}::test_a_layer_makes_only_its_own_type_s_calls",
    ),
    "all-to-all CP: every rank takes the first sinks": (
        "transformer/context_parallel.py",
        "sinks.chunk(ranks)[self.group.rank()]",
        "sinks.chunk(ranks)[0]",
        CP_TYPES,
    ),
    "all-to-all CP: dropout counts one TP rank's heads": (
        "transformer/context_parallel.py",
        "dropout.rows.shape[1] * frame.context.layout.tp",
        "dropout.rows.shape[1]",
        f"{CP_TYPES}::test_layers_of_each_type_train_as_one_process_does",
    ),
    "phases: a dataset starts again in each": (
        "data/order.py",
        "positions.get(number, Position()).advance(",
        "Position().advance(",
        PHASES,
    ),
    "phases: joined windows share a document": (
        "data/phased.py",
        'before["document_ids"][-1] + 1',
        'before["document_ids"][-1]',
        JOINED,
    ),
    "phases: a checkpoint forgets whole windows": (
        "resolution/history.py",
        "_words(sorted(mix.restarts))",
        "_words([])",
        JOINED,
    ),
    "spike guard: spikes stay out of the window": (
        "engine/spike_guard.py",
        "torch.where(counts, ",
        "torch.where(counts & ~is_spike, ",
        SPIKES,
    ),
    "spike guard: a shorter window takes the oldest norms": (
        "engine/spike_guard.py",
        "norms[-len(self._norms) :]",
        "norms[: len(self._norms)]",
        SPIKES,
    ),
    "objectives: each DP rank divides by its own count": (
        "engine/objective_passes.py",
        '        self._context.group("dp").all_reduce(total)\n',
        "",
        OBJECTIVE,
    ),
    "objectives: the loss misses the loss scale": (
        "engine/objective_passes.py",
        "self._loss_scale / torch.where",
        "1 / torch.where",
        f"{OBJECTIVE}::test_the_loss_scale_does_not_reach_an_objectives_gradient",
    ),
    "objectives: DPO counts texts for pairs": (
        "engine/preferences.py",
        "sum(count // 2 for count in counts)",
        "sum(counts)",
        "training/test_post_training.py",
    ),
    "packing: a loss weight is a token early": (
        "data/chat/packing.py",
        "loss_mask[span] = weights[1:]",
        "loss_mask[span] = weights[:-1]",
        "data/chat/test_datasets.py",
    ),
    "packing: padding joins the first sample": (
        "engine/token_budget.py",
        "np.full((len(rows), length), len(arrays))",
        "np.full((len(rows), length), 0)",
        PACKING,
    ),
    "format 2: a table may leave a hole": (
        "checkpoint/lookup.py",
        "if find_tiling_fault(box.shape, shared):",
        "if False:",
        INDEX,
    ),
    "format 2: no checksum of the catalog": (
        "checkpoint/lookup.py",
        "if checksum(data) != part.page_checksum:",
        "if False:",
        INDEX,
    ),
    "stores: listings are kept": (
        "storage/client.py",
        "use_listings_cache=False",
        "use_listings_cache=True",
        "storage/test_operations.py::test_a_listing_shows_what_another_process_has_just_written",
    ),
    "lease: a renewal changes nothing": ("storage/lease.py", "self._renewals += 1", "pass", LEASE),
    "lease: another machine's process is looked up here": (
        "storage/lease.py",
        ' or record.get("machine") != _machine()',
        "",
        f"{LEASE}::test_a_live_job_on_another_machine_is_not_looked_up_by_its_process_id",
    ),
    "chat cache: one entry for any length": (
        "data/chat/cached_corpus.py",
        "[key, max_tokens, truncate]",
        "[key, truncate]",
        CHAT_CACHE,
    ),
    "chat cache: one entry for any masking of reasoning": (
        "data/chat/tokenizing.py",
        ", self.config.sft_mask_empty_reasoning]",
        "]",
        f"{CHAT_CACHE}::test_each_setting_for_reasoning_has_an_entry_of_its_own",
    ),
    "FP8: all experts share the first one's copy": (
        "kernels/fp8/weights.py",
        "weight.stride(), expert)",
        "weight.stride())",
        FP8,
    ),
    "FP8: hybrid gradients have the range of e4m3": (
        "kernels/fp8/products.py",
        'torch.float8_e5m2 if fp8_format == "hybrid" else _VALUES',
        "_VALUES",
        "kernels/test_fp8.py::test_gradients_are_near_16_bit_ones_and_each_weight_is_cast_once_a_step",
    ),
}


def is_stale(file, right, _wrong, tests):
    path = ROOT / "megatron_lite" / file
    if not path.exists() or path.read_text().count(right) != 1:
        return True
    for test in tests.split():
        name, _, function = test.partition("::")
        path = ROOT / "tests" / name
        if not path.exists() or (function and f"def {function}(" not in path.read_text()):
            return True
    return False


def rewrite(path, source):
    path.write_text(source)
    # Python would take bytecode for current after a change of the same size within the same second.
    Path(cache_from_source(path)).unlink(missing_ok=True)


def first_failure(copy, tests):
    """The id of a test, or None."""
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *tests]
    # A test's own processes must import the copy too.
    done = subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True)
    if done.returncode == 0:
        return None
    failure = re.search(r"^FAILED (\S+::\w+)", done.stdout, re.MULTILINE)
    assert failure, f"pytest could not run {tests}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
    return failure[1]


def failure_with_bug(copy, file, right, wrong, tests):
    path = copy / "megatron_lite" / file
    source = path.read_text()
    rewrite(path, source.replace(right, wrong))
    test = first_failure(copy, [f"tests/{name}" for name in tests.split()])
    rewrite(path, source)
    return test


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""], help="Only the bugs with one of these in their name.")
    parser.add_argument("--check", action="store_true", help="Only check that their code and tests still exist.")
    arguments = parser.parse_args()
    chosen = {name: mutant for name, mutant in MUTANTS.items() if any(word in name for word in arguments.words)}
    if not chosen:
        parser.error("no bug has one of these words in its name")
    if stale := [name for name, mutant in chosen.items() if is_stale(*mutant)]:
        sys.exit("The code or the tests of these have changed:\n" + "\n".join(stale))
    if arguments.check:
        print(f"All {len(chosen)} bugs can be planted.")
        return 0
    survivors = 0
    catchers = set()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("megatron_lite", "tests", "benchmarks", "examples", "docs"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for name, mutant in chosen.items():
            if test := failure_with_bug(Path(folder), *mutant):
                catchers.add(test)
                print(f"caught    {name}  ({test.partition('::')[2]})", flush=True)
            else:
                survivors += 1
                print(f"SURVIVED  {name}", flush=True)
        if catchers and (test := first_failure(Path(folder), sorted(catchers))):
            sys.exit(f"{test} fails without a bug too, so it has caught none.")
    return survivors


if __name__ == "__main__":
    sys.exit(bool(main()))
