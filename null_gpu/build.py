"""Compiles the library, and makes the environment in which a process loads it. It does not import torch."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).resolve().parent / "native"
_REPOSITORY = _SOURCES.parents[1]
_LIBRARY = "libcuda.so.1"
# -Bsymbolic: calls within the library stay there, whichever other library has a function of that name.
_FLAGS = ("-std=c++17", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic")
# Under site-packages. pip's CUDA runtime lacks the crt/ headers, which Triton ships.
_HEADERS = {
    "nvidia/cu13/include": "cuda_runtime_api.h",
    "nvidia/cudnn/include": "cudnn.h",
    "nvidia/nccl/include": "nccl.h",
    "triton/backends/nvidia/include": "crt/host_defines.h",
}


class NullGpuError(Exception):
    """The null GPU cannot do what was asked. The message names a way out."""


def environment() -> dict[str, str]:
    """The variables to add to a new process's environment. The first call builds the library."""
    cache = _cache_folder()
    library = _build(cache)
    (cache / "kernels").mkdir(exist_ok=True)
    return {
        "LD_PRELOAD": _put_first(library, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _put_first(library.parent, "LD_LIBRARY_PATH"),
        "PYTHONPATH": _put_first(_REPOSITORY, "PYTHONPATH"),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Autotuners see made-up timings here, so their choices must never reach a real GPU.
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(cache / "kernels"),
        # One rank takes one core.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Otherwise expandable segments ask NVML about the fabric, and there is no NVML.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        # Otherwise a large group collects NCCL ids from several of its ranks.
        "TORCH_NCCL_RANKS_PER_ROOT": "1000000",
        # Otherwise a native thread polls the store, which is written in Python, even while Python shuts down.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }


def _put_first(path: Path, variable: str) -> str:
    others = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry not in ("", str(path))]
    return os.pathsep.join([str(path), *others])


def _cache_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"null-gpu-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # Code is loaded from it.
        raise NullGpuError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _include_folders() -> list[Path]:
    torch = importlib.util.find_spec("torch")
    if sys.platform == "linux" and torch is not None and torch.origin is not None:
        site = Path(torch.origin).parents[1]
        if all((site / folder / header).is_file() for folder, header in _HEADERS.items()):
            return [site / folder for folder in _HEADERS]
    raise NullGpuError(
        f"The null GPU needs Linux and pip's CUDA 13 build of torch, which {sys.executable} does not have. "
        "Run `make install-cuda`, and use .venv-cuda/bin/python."
    )


def _build(cache: Path) -> Path:
    includes = _include_folders()
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    headers = [folder / header for folder, header in zip(includes, _HEADERS.values(), strict=True)]
    for file in (*sorted(_SOURCES.iterdir()), *headers):
        digest.update(file.read_bytes())
    library = cache / f"lib-{digest.hexdigest()[:16]}" / _LIBRARY
    library.parent.mkdir(exist_ok=True)
    with (library.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers start together.
        if not library.exists():
            _compile(library, includes)
    return library


def _compile(library: Path, includes: list[Path]) -> None:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise NullGpuError(
            f"The null GPU is compiled on first use, and there is no {compiler}. Install g++, or set CXX."
        )
    unfinished = library.with_name("unfinished")
    command = [compiler, *_FLAGS, f"-Wl,-soname,{_LIBRARY}", *(f"-isystem{folder}" for folder in includes)]
    command += [*map(str, sorted(_SOURCES.glob("*.cpp"))), "-o", str(unfinished), "-ldl"]
    if subprocess.run(command).returncode:
        raise NullGpuError(f"{compiler} could not compile {_SOURCES}. Its messages are above.")
    link = library.with_name("libcuda.so")  # Triton links its launcher with -lcuda.
    link.unlink(missing_ok=True)
    link.symlink_to(_LIBRARY)
    unfinished.replace(library)
