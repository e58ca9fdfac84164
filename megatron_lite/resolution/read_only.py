"""Jobs that refuse every change. Users build configs by assignment, so the classes themselves cannot be frozen."""

from __future__ import annotations

import copy
from dataclasses import FrozenInstanceError
from functools import cache
from typing import Any, NoReturn

from megatron_lite.config import JobConfig


def read_only(job: JobConfig) -> JobConfig:
    """A read-only copy of `job`. What `copy.deepcopy` or `dataclasses.replace` makes of that is editable again."""
    job = copy.deepcopy(job)
    for config in (*job.sections().values(), job):
        editable: Any = type(config)
        config.__class__ = _read_only_class(editable)
    return job


@cache
def _read_only_class(editable: type[Any]) -> type[Any]:
    def refuse(config: Any, name: str, *_: object) -> NoReturn:
        raise FrozenInstanceError(f"{name} belongs to a resolved job. Change the flags, or a deep copy of the job.")

    def build_editable(_: type, *args: Any, **kwargs: Any) -> Any:
        return editable(*args, **kwargs)

    def copy_as_editable(config: Any, _: int) -> tuple[Any, ...]:
        return object.__new__, (editable,), dict(vars(config))

    def equals(config: Any, other: object) -> bool:
        return bool(copy.copy(config) == copy.copy(other))

    methods = {
        "__setattr__": refuse,
        "__delattr__": refuse,
        "__new__": build_editable,
        "__reduce_ex__": copy_as_editable,
        "__eq__": equals,
    }
    return type(editable.__name__, (editable,), methods)
