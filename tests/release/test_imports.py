"""Every released module still imports with what it defined, and no file imports itself by way of others."""

import importlib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

HERE = Path(__file__).parent
# Parts of mechanisms that were replaced whole. No `__all__`, document or example ever showed them.
RETIRED = {
    "megatron_lite.kernels.attention.varlen.aten",
    "megatron_lite.tensor_parallel.matmul.ring_scattered_matmul",
    "megatron_lite.tensor_parallel.ring",
    "megatron_lite.tensor_parallel.traced_matmul.announce_sinks",
}


def test_each_released_module_still_has_each_name_that_it_defined():
    lost = []
    for line in (HERE / "definitions.txt").read_text().splitlines():
        path, *names = line.split()
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if error.name.startswith("megatron_lite"):
                lost.append(path)
            continue  # It needs an optional package.
        lost += [f"{path}.{name}" for name in names if not hasattr(module, name)]
    lost = [name for name in lost if name not in RETIRED]
    assert not lost, f"programs rely on these (see megatron_lite/moved.py): {' '.join(lost)}"


def test_no_files_import_each_other_even_locally_or_for_types():
    graph = grimp.build_graph("megatron_lite", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "megatron_lite.training.launch" in imports["megatron_lite.cli.train"], "local imports count"
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"an import cycle: {' imports '.join(reversed(error.args[1]))}")
