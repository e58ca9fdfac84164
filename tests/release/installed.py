"""Installs the last commit into a new environment, as a user would, and runs every command and some tests there.

python -m tests.release.installed oldest FOLDER    # from a wheel, with each lower bound of pyproject.toml
python -m tests.release.installed newest FOLDER    # from a git URL, with the newest of everything

The environment has this Python's version, and takes about 6 GB. Name steps after FOLDER to repeat only those.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}

TWO_RANKS = "torchrun --standalone --nproc-per-node 2 -m megatron_lite"
MODEL = """--preset llama-tiny --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --seq-length 32
    --global-batch-size 2 --tokenizer-model bytes"""
RUN = f"{MODEL} --data-path corpus_text_document --train-iters 2 --lr 1e-3 --peak-tflops 1"
GATED = "--mixer gated_attention --gate-bias 2"
PLUGIN_PROJECT = """
[project]
name = "gated-attention"
version = "1"
entry-points."megatron_lite.plugins".gated = "gated_attention"
"""

# Each command line, and something that it must print.
WITHOUT_EXTRAS = {
    "megatron-lite preprocess --input text.txt --output-prefix corpus --tokenizer-model bytes --append-eod": "tokens",
    "megatron-lite preview --data-path corpus_text_document --seq-length 32 --tokenizer-model bytes": "Sample 0",
    f"{TWO_RANKS} train {RUN} --tensor-model-parallel-size 2 --save run --save-interval 1 "
    "--tensorboard-dir board": "loss",
    f"megatron-lite train {RUN} --plugin plugin/gated_attention.py {GATED} --save gated": "loss",
    f"{TWO_RANKS} selfcheck {MODEL} --pipeline-model-parallel-size 2": "PASSED",
    "megatron-lite measure machine.yaml": "Wrote machine.yaml",
    "megatron-lite inspect run": "adam",
    "megatron-lite verify run": "checksum",
    "megatron-lite samples run --iteration 2": "Iteration 2 read 2",
    "megatron-lite reshard run resharded --pipeline-model-parallel-size 2": "resharded",
    "megatron-lite average run/iter_0000001 resharded mean": "the mean of 2",
    "megatron-lite eval mean --text text.txt --seq-length 32": "erplexity",
}
# By extra, a command line that needs it.
NEEDS_EXTRA = {
    "hf": "megatron-lite preview --sft-data-path chats.jsonl --chat-template chatml --tokenizer-model bytes "
    "--seq-length 512",
    "gguf": "megatron-lite export run run.gguf --format gguf",
    "data": "megatron-lite preprocess --input empty.jsonl.zst text.txt --output-prefix more --tokenizer-model bytes",
    "plots": f"megatron-lite plan {MODEL} --gpus 2 --hardware h100-sxm --picture plan.png",
    "wandb": f"megatron-lite train {RUN} --wandb-project tiny",
    "s3": "megatron-lite inspect s3://bucket/run",
}
WITH_EXTRAS = {
    NEEDS_EXTRA["hf"]: "assistant",
    NEEDS_EXTRA["gguf"]: "Exported",
    NEEDS_EXTRA["data"]: "tokens",
    NEEDS_EXTRA["plots"]: "Predictions",
    NEEDS_EXTRA["wandb"]: "wandb sync",
    "megatron-lite export run exported --format hf": "Exported",
    "megatron-lite import exported imported": "imported",
    "megatron-lite quantize imported int8 --scheme w8a8 --calibration-text text.txt --calibration-tokens 512 "
    "--eval-tokens 128": "int8",
    "megatron-lite demo --folder demo --train-iters 2 --lr-warmup-iters 0 --global-batch-size 2 --micro-batch-size 1 "
    "--seq-length 32 --eval-iters 1 --log-interval 1": "transformers loads it",
}
# The smallest frame of Zstandard: it holds no bytes.
EMPTY_ZSTD = bytes.fromhex("28b52ffd2000010000")
TESTS = [
    "release/test_frozen.py::test_a_checkpoint_of_each_version_resumes_to_its_known_losses",
    "training/test_sharding.py::test_sharded_gradients_match_one_process",
    "optim/test_muon.py::test_muon_equals_a_plain_reference",
    "kernels/test_fp8.py::test_blockwise_rounds_alike_in_every_layout",
    "kernels/test_fp8.py::test_the_product_on_a_cpu_is_torchs_scaled_one",
    "transformer/test_cp_comm_type.py::test_layers_of_each_type_train_as_one_process_does",
    "convert/huggingface/test_families.py",
]


class Environment:
    """Commands run in `work`, where no checkout can be imported."""

    def __init__(self, folder, *, oldest):
        self.folder = folder
        self.oldest = oldest
        self.work = folder / "work"
        self.failures = 0
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "AWS_"))}
        own = {"PATH": f"{folder}/venv/bin:{os.environ['PATH']}", "MEGATRON_LITE_CACHE": f"{folder}/cache"}
        self.variables = inherited | OFFLINE | own | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(self, line):
        """Its exit code, and all that it printed."""
        done = subprocess.run(
            shlex.split(line),
            cwd=self.work,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        return done.returncode, done.stdout

    def report(self, passed, what, output):
        print(f"{'ok' if passed else 'FAILED':<6}  {' '.join(what.split())[:110]}", flush=True)
        if not passed:
            self.failures += 1
            print(output[-3000:], flush=True)

    def expect(self, line, text):
        code, output = self.run(line)
        self.report(code == 0 and text in output, line, output)

    def pip(self, words):
        code, output = self.run(f"pip {words}")
        if code:
            sys.exit(f"pip {words} failed:\n{output[-3000:]}")

    def source(self):
        if self.oldest:
            (wheel,) = self.folder.glob("*.whl")
            return wheel.as_uri()
        return git_url()

    def install(self, requirements, bounds=()):
        """The oldest environment gets exactly the lower `bounds`. What it has already stays, if that suffices."""
        pins = [bound.replace(">=", "==") for bound in bounds if self.oldest and ">=" in bound]
        self.pip(f"install --no-compile {requirements} {' '.join(pins)}")


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, check=True, capture_output=True, text=True).stdout.split()


def git_url():
    """With a host, which pip 23 needs after a package's name."""
    return f"git+{ROOT.as_uri().replace('://', '://localhost')}@{git('rev-parse', 'HEAD')[0]}"


def install(environment):
    folder = environment.folder
    if not (folder / "venv").exists():
        venv.create(folder / "venv", with_pip=True, symlinks=True)
    if environment.oldest:
        for wheel in folder.glob("*.whl"):
            wheel.unlink()
        environment.pip(f"wheel --no-deps --wheel-dir .. {git_url()}")
    environment.pip("uninstall --yes megatron-lite")
    environment.install(environment.source(), PROJECT["dependencies"])
    (packages,) = folder.glob("venv/lib/*/site-packages")
    missing = [name for name in git("ls-files", "megatron_lite") if not (packages / name).exists()]
    environment.report(not missing, "every file of the package is installed", str(missing))


def without_extras(environment):
    work = environment.work
    shutil.rmtree(work)
    (work / "plugin").mkdir(parents=True)
    shutil.copy(ROOT / "examples/plugins/gated_attention.py", work / "plugin")
    shutil.copy(ROOT / "examples/chats.jsonl", work)
    (work / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(100)))
    (work / "empty.jsonl.zst").write_bytes(EMPTY_ZSTD)
    for line, text in WITHOUT_EXTRAS.items():
        environment.expect(line, text)


def entry_point(environment):
    line = "megatron-lite generate gated --prompt 12 --max-new-tokens 4 --json"
    code, output = environment.run(line)
    environment.report(code == 2 and "--plugin" in output, "a checkpoint is refused without its plug-in", output)
    (environment.work / "plugin/pyproject.toml").write_text(PLUGIN_PROJECT)
    environment.install("./plugin")
    environment.expect(line, "stop_reason")
    environment.expect(f"megatron-lite train {RUN} {GATED} --load gated --train-iters 3", "loss")
    environment.pip("uninstall --yes gated-attention")


def missing_extras(environment):
    for extra, line in NEEDS_EXTRA.items():
        code, output = environment.run(line)
        is_clear = output.count(f'pip install "megatron-lite[{extra}]"') == 1 and "Traceback" not in output
        expected = 0 if extra == "wandb" else 2  # A run goes on without that log.
        environment.report(code == expected and is_clear, f"one message names the missing extra {extra}", output)


def with_extras(environment):
    bounds = [bound for extra in NEEDS_EXTRA for bound in PROJECT["optional-dependencies"][extra]]
    environment.install(f"'megatron-lite[{','.join(NEEDS_EXTRA)}] @ {environment.source()}'", bounds)
    for line, text in WITH_EXTRAS.items():
        environment.expect(line, text)
    _, usage = environment.run("megatron-lite --help")
    commands = set(re.findall(r"^  (\w+)  +[A-Z]", usage, re.MULTILINE))
    lines = " ".join([*WITHOUT_EXTRAS, *WITH_EXTRAS, "megatron-lite generate"])
    not_run = commands - set(re.findall(r"megatron.lite (\w+)", lines))
    environment.report(commands and not not_run, f"all {len(commands)} commands are among these", str(not_run))


def tests(environment):
    environment.install("pytest hypothesis")
    for name in ("tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / name, environment.work / name, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", environment.work)
    _, packages = environment.run("pip list --format freeze")
    print(f"Python {sys.version.split()[0]}", *re.findall(r"^(?:torch|transformers|numpy)==.*", packages, re.MULTILINE))
    code, output = environment.run(
        f"pytest -q --tb line --show-capture no --disable-warnings {' '.join(f'tests/{name}' for name in TESTS)}"
    )
    (environment.folder / "pytest.log").write_text(output)
    environment.report(code == 0, output.splitlines()[-1], output)


STEPS = {step.__name__: step for step in (install, without_extras, entry_point, missing_extras, with_extras, tests)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("versions", choices=("oldest", "newest"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", help=f"Default: {' '.join(STEPS)}.")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - STEPS.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(STEPS)}")
    if not arguments.steps and arguments.folder.exists():
        parser.error(f"{arguments.folder} exists. Give a new folder, or the steps to repeat there.")
    environment = Environment(arguments.folder.resolve(), oldest=arguments.versions == "oldest")
    environment.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.steps or STEPS:
        STEPS[name](environment)
    return environment.failures


if __name__ == "__main__":
    sys.exit(bool(main()))
