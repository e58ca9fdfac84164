"""Plants plausible bugs in a copy of the package, one at a time, and checks that the tests catch each.

python -m tests.release.mutants [WORD]
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
GRADIENTS, RESUME = "training/test_gradients.py", "training/test_resume.py"
SURVIVING, LAYERS, MOE = "training/test_surviving.py", "tensor_parallel/test_layers.py", "transformer/test_moe.py"
GPT_OSS = "models/test_gpt_oss.py"
MLA, DEEPSEEK = "transformer/test_latent_attention.py", "convert/huggingface/test_deepseek.py"
MTP = "models/test_mtp.py"
DELTA_NET = "transformer/test_gated_delta_net.py"

# By name: the file, the right code, the wrong code, and the tests that should fail.
MUTANTS = {
    "no TP sum of partial gradients": (
        "layout/spec.py",
        "(self.tensor_axis,) * self.partial + data",
        "data",
        GRADIENTS,
    ),
    "no sum of tied gradients": ("layout/spec.py", ' + ("ends",) * self.tied', "", GRADIENTS),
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
}


def survives(copy, file, right, wrong, tests):
    path = copy / "megatron_lite" / file
    source = path.read_text()
    assert source.count(right) == 1, f"{file} no longer has this once: {right}"
    path.write_text(source.replace(right, wrong))
    command = [sys.executable, "-B", "-m", "pytest", "-xq", *(f"tests/{name}" for name in tests.split())]
    code = subprocess.run(command, cwd=copy, capture_output=True).returncode
    path.write_text(source)
    assert code in (0, 1), f"pytest could not run {tests}"
    return code == 0


def main(word=""):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in ("megatron_lite", "tests", "benchmarks"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for name, mutant in MUTANTS.items():
            if word in name:
                survived = survives(Path(folder), *mutant)
                survivors += survived
                print(f"{'SURVIVED' if survived else 'caught':<8}  {name}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
