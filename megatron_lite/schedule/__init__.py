"""Pipeline schedules as data: generate the passes, simulate them, and lower them to programs."""

from megatron_lite.schedule.actions import Compute, Exchange, Message, Pass, Program, Schedule
from megatron_lite.schedule.kinds import SCHEDULES, generate
from megatron_lite.schedule.lowering import build_program, lower
from megatron_lite.schedule.rendering import render
from megatron_lite.schedule.simulator import Costs, Span, Timeline, simulate

__all__ = [
    "SCHEDULES",
    "Compute",
    "Costs",
    "Exchange",
    "Message",
    "Pass",
    "Program",
    "Schedule",
    "Span",
    "Timeline",
    "build_program",
    "generate",
    "lower",
    "render",
    "simulate",
]
