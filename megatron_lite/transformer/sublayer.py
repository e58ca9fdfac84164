"""What a layer asks of its mixer and its feed-forward, and how their modules are registered."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import MISSING, is_dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from torch import Tensor, nn

from megatron_lite.architecture.config import TransformerConfig
from megatron_lite.architecture.mup import hidden_std
from megatron_lite.architecture.registry import FEED_FORWARD, MIXER, Kind, register
from megatron_lite.architecture.sublayer import AXES, SublayerSpec
from megatron_lite.config.settings import check_new_settings
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Init
from megatron_lite.tensor_parallel import RowParallelLinear, Scope
from megatron_lite.tensor_parallel.matmul import Recompute
from megatron_lite.tensor_parallel.module import init_rule
from megatron_lite.transformer.frame import Frame, FramedModule


class Slot(NamedTuple):
    """Where a sublayer is built. Its spec says what it computes, and `config` how: precision, dropout, recompute.

    `layer_number` is global and starts at 1. Only a layer that is used on its own can be other than `causal`.
    """

    config: TransformerConfig
    scope: Scope
    layer_number: int = 1
    causal: bool = True


class Sublayer(FramedModule):
    """A mixer or a feed-forward that minds the layout itself, as the built-in ones do.

    It maps the normalised stream, `[s, b, h]`, to a result of that shape and a bias or None, which the layer adds
    together with dropout and the residual. Under CP s is this rank's share of the sequence, and under SP 1/tp of that.

    Attributes:
        role: `MIXER` or `FEED_FORWARD`.
        spec_class: The spec that it is registered with, if no other is given.
        recompute_name: Its name in --recompute-modules, if the layer may recompute it as a whole.
        is_one_graph: Whether --compile may trace it as a part of its layer, where TP is 1.
    """

    role: ClassVar[str]
    spec_class: ClassVar[type[SublayerSpec]] = SublayerSpec
    recompute_name: ClassVar[str | None] = None
    is_one_graph = False

    @classmethod
    def build(cls, spec: Any, slot: Slot) -> Self:
        raise NotImplementedError

    def inputs(self, frame: Frame) -> Any:
        """What `run` needs of the micro-batch. This is called outside any compiled graph."""
        return frame

    def graph_inputs(self, frame: Frame) -> Any:
        """`inputs` as a compiled graph must take them: tensors and constants. Asked only if `is_traceable`."""
        return None

    def is_traceable(self, frame: Frame) -> bool:
        return self.is_one_graph

    def run(self, x: Tensor, inputs: Any, recompute: Recompute | None) -> tuple[Tensor, Tensor | None]:
        """Given `recompute`, it need not save x for backward: that function gives x again."""
        return self(x, inputs, recompute)

    def follow_reach(self, spec: Any) -> None:
        """Take a spec that differs in RoPE or its window. Only built-in mixers are asked to."""
        raise NotImplementedError

    def lora_targets(self) -> Iterator[tuple[str, nn.Module]]:
        """Its layers that can take an adapter, each with its name in --lora-target-modules."""
        for path, module in self.named_modules():
            if hasattr(module, "adapter"):
                yield path.rpartition(".")[2], module


Module = TypeVar("Module", bound=type[Sublayer])


def register_mixer(name: str, spec: type[SublayerSpec] | None = None) -> Callable[[Module], Module]:
    """Make a class available as `--mixer NAME`:

        @register_mixer("short_convolution", ConvolutionSpec)
        class ShortConvolution(Mixer): ...

    Args:
        name: What flags and checkpoints call it.
        spec: A frozen dataclass of its settings. Default: that of the class that it extends.
    """
    return _registration(MIXER, name, spec)


def register_feed_forward(name: str, spec: type[SublayerSpec] | None = None) -> Callable[[Module], Module]:
    """Make a class available as `--feed-forward NAME`. The arguments are those of `register_mixer`."""
    return _registration(FEED_FORWARD, name, spec)


def _registration(role: str, name: str, spec: type[SublayerSpec] | None) -> Callable[[Module], Module]:
    if not isinstance(name, str):
        raise ConfigError(f'A {role} needs a name, as in @register_{role.replace("-", "_")}("my_layer").')

    def decorate(module: Module) -> Module:
        if getattr(module, "role", None) != role:
            bases = "Attention or Mixer" if role == MIXER else "FeedForward"
            raise ConfigError(f"{module.__name__} cannot be a {role}. Derive it from megatron_lite.plugin's {bases}.")
        kind = Kind(role=role, name=name, spec=spec or module.spec_class, module=module)
        _check_spec_class(kind)
        check_new_settings(kind)
        register(kind)
        return module

    return decorate


def _check_spec_class(kind: Kind) -> None:
    spec = kind.spec
    base = kind.module.spec_class
    if not (isinstance(spec, type) and issubclass(spec, base) and is_dataclass(spec)):
        raise ConfigError(f"The spec of {kind.name} must be a subclass of {base.__name__}.")
    if vars(spec).get("__dataclass_fields__") is None:
        raise ConfigError(f"Put @dataclass(frozen=True, kw_only=True) above {spec.__name__}.")
    for name, entry in kind.settings.items():
        if entry.default is MISSING or entry.metadata["option"].kind not in ("run", "architecture"):
            raise ConfigError(f"{spec.__name__}.{name} must be an architecture setting with a default.")
    axes = kind.spec.cannot_split
    if isinstance(axes, str) or not set(axes) <= AXES.keys():
        raise ConfigError(f"{spec.__name__}.cannot_split is {axes!r}. Make it a tuple of some of {', '.join(AXES)}.")


def output_init(config: TransformerConfig) -> Init:
    """Layers that write to the residual stream start smaller, so that its variance does not grow with depth."""
    return init_rule(config.output_layer_init_method, hidden_std(config) / math.sqrt(2 * config.num_layers))


def output_projection(
    config: TransformerConfig, width: int, scope: Scope, *, bias: bool | None = None
) -> RowParallelLinear:
    """It returns its bias, which the layer adds together with dropout and the residual."""
    return RowParallelLinear(
        width,
        config.hidden_size,
        config=config,
        init_method=output_init(config),
        bias=config.add_bias_linear if bias is None else bias,
        input_is_parallel=True,
        skip_bias_add=True,
        scope=scope,
    )
