"""`torch.export`, which keeps a forward pass, with care for what that would lose of backward and of the mode."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from megatron_lite.errors import ConfigError
from megatron_lite.torch_private import tree_leaves


def export(module: nn.Module, inputs: Sequence[Tensor]) -> Any:
    """A program of functional ATen calls, whose gradients are the module's."""
    custom: list[str] = []
    # Export would take a tensor that is given twice for one input.
    distinct = tuple(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs)
    hook = module.register_forward_hook(lambda _, __, outputs: custom.extend(_custom_backwards(outputs)))
    try:
        # The warnings are about torch's own internals.
        with hook, torch.enable_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.export.export(module, distinct)
            _detach_what_had_no_grad(program.graph_module)
            program = program.run_decompositions({})
    except Exception as error:
        raise ConfigError(
            f"torch.export cannot trace {type(module).__name__}: {str(error).strip().splitlines()[0]} Check the "
            "example inputs, and move control flow that depends on their values out of forward."
        ) from error
    if custom:
        raise ConfigError(
            f"A trace would lose the backward of the autograd.Function {custom[0]}. Write it with plain operators "
            "and detach(), or as a torch.library.custom_op."
        )
    return program


def _custom_backwards(outputs: Any) -> list[str]:
    waiting = [leaf.grad_fn for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    names = (type(node).__name__ for node in seen if isinstance(node, BackwardCFunction))
    # A custom_op stays one call in the trace, and keeps its backward.
    return sorted(name.removesuffix("Backward") for name in names if not name.startswith("GeneratedBackwardFor"))


def _detach_what_had_no_grad(root: Any) -> None:
    """Decomposing inlines a `no_grad` block, and forgets that it was one."""
    for owner in (part for part in root.modules() if isinstance(part, torch.fx.GraphModule)):
        for block in owner.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled
        ):
            if block.args[0]:
                continue
            inner = getattr(owner, block.args[1].target)
            for node in inner.graph.output_node().all_input_nodes:
                with inner.graph.inserting_before(inner.graph.output_node()):
                    detached = inner.graph.call_function(torch.ops.aten.detach.default, (node,))
                detached.meta = dict(node.meta)
                inner.graph.output_node().replace_input_with(node, detached)
            inner.recompile()


def depends_on_mode(module: nn.Module, inputs: Sequence[Tensor], program: Any) -> bool:
    """Whether `train()` and `eval()` give different programs."""
    modes = {part: part.training for part in module.modules()}
    try:
        with suppress(ConfigError):
            return str(export(module.train(not module.training), inputs).graph) != str(program.graph)
        return True
    finally:
        for part, mode in modes.items():
            part.training = mode


def first_names(module: nn.Module) -> dict[str, str]:
    """For each name of a parameter or buffer, the first name of that tensor."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    first = {id(tensor): name for name, tensor in reversed(named)}
    return {name: first[id(tensor)] for name, tensor in named}
