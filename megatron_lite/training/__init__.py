"""The engine, for your own loops, and the loop that `pretrain.py` runs around it."""

from megatron_lite.engine.batch import Samples
from megatron_lite.engine.objective import Objective
from megatron_lite.engine.result import StepResult
from megatron_lite.training.callbacks import Run
from megatron_lite.training.from_flags import Engine
from megatron_lite.training.launch import train
from megatron_lite.training.supervision.watchdog import watched

__all__ = ["Engine", "Objective", "Run", "Samples", "StepResult", "train", "watched"]
