"""Keeps the import paths of released modules working after their code has moved."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "megatron_lite."

# A released module, and the modules that now hold its names. One that is a package and has no names has none.
MOVED: dict[str, tuple[str, ...]] = {
    # Settings
    "config.cost": ("architecture.flops",),
    "config.derived": ("architecture.derived",),
    "config.option": ("architecture.option",),
    "config.syntax": ("architecture.syntax",),
    "config.transformer": ("architecture.config",),
    # Layers and models
    "tensor_parallel.weight_gradient": ("kernels.weight_gradient",),
    "models.vocabulary": ("models.embedding", "models.output_layer"),
    "transformer.attention": ("transformer.mixers.attention",),
    # Training
    "schedule.generators": ("schedule.kinds", "schedule.orders"),
    "training.auto_parallel": ("sizing.auto_parallel",),
    "training.batch": ("engine.batch",),
    "training.calibration": ("sizing.calibration",),
    "training.changes": ("resolution.changes",),
    "training.consistency": ("training.supervision.consistency", "engine.replicas"),
    "training.dry_run": ("sizing.dry_run",),
    "training.engine": ("training.from_flags", "engine.rank"),
    "training.hardware": ("engine.hardware",),
    "training.loading": ("engine.loading",),
    "training.memory": ("sizing.memory",),
    "training.passes": ("engine.passes",),
    "training.result": ("engine.result",),
    "training.resume": ("resolution.resume", "resolution.changes"),
    "training.saving": ("training.checkpointing",),
    "training.source": ("resolution.weight_source",),
    "training.state": ("engine.state",),
    "training.stopping": ("training.supervision.stopping",),
    "training.tensor_checks": ("engine.tensor_checks",),
    "training.vocabulary": ("resolution.tokenizer",),
    "training.warm_up": ("engine.warm_up",),
    "training.watchdog": ("training.supervision.watchdog",),
    # Other formats
    "convert.engines": (),
    "convert.engines.gguf_architecture": ("convert.gguf.architecture",),
    "convert.engines.gguf_tokenizer": ("convert.gguf.tokenizer",),
    "convert.engines.gguf_vocabulary": ("convert.gguf.vocabulary",),
    "convert.engines.limits": ("convert.limits",),
    "convert.engines.special_tokens": ("convert.special_tokens",),
    "convert.engines.turbomind_config": ("convert.turbomind.config_files",),
    "convert.engines.turbomind_int4": ("convert.turbomind.int4",),
    "convert.engines.weights": ("convert.engine_weights",),
    "convert.formats": (),
    "convert.formats.gguf": ("convert.gguf.exporter",),
    "convert.formats.hf": ("convert.huggingface.exporter",),
    "convert.formats.megatron": ("convert.megatron.exporter",),
    "convert.formats.peft": ("convert.peft.exporter",),
    "convert.formats.turbomind": ("convert.turbomind.exporter",),
    "convert.huggingface.adapter": ("convert.peft.adapter",),
    "convert.huggingface.source": ("convert.huggingface.importer",),
    "convert.megatron.source": ("convert.megatron.importer",),
    "convert.source": ("convert.stored_model", "convert.export_options"),
    # The planner
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        old = name.removeprefix(_PACKAGE)
        if old == name or old not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{old}.") for other in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(_PACKAGE + home) for home in MOVED[module.__name__.removeprefix(_PACKAGE)]]
        if len(homes) == 1 and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = homes[0]  # The same object, so that patching either patches both.
            return
        names: dict[str, Any] = {}
        for home in reversed(homes):
            names |= {name: value for name, value in vars(home).items() if not name.startswith("__")}
        vars(module).update(names)


def install() -> None:
    sys.meta_path.append(_OldPaths())
