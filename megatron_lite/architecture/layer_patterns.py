"""What each layer has, by the settings that may differ from one layer to the next. Layers are global, and 0-based."""

from collections.abc import Sequence

from megatron_lite.architecture.registry import FEED_FORWARD, MIXER, Kind, all_kinds, find_kind

Pattern = int | tuple[int, ...]
"""A period, or a 0 or a 1 for each layer."""

_DEFAULT_KINDS = {MIXER: "attention", FEED_FORWARD: "mlp"}


class LayerPatterns:
    """A base of `TransformerConfig`, whose fields these are."""

    num_layers: int
    mixer: tuple[str, ...]
    feed_forward: tuple[str, ...]
    num_moe_experts: int | None
    moe_layer_freq: Pattern
    window_size: tuple[int, int] | None
    window_attn_skip_freq: Pattern | None
    position_embedding_type: str
    no_rope_freq: Pattern | None
    cp_comm_type: tuple[str, ...]

    def kind_of(self, role: str, layer: int) -> Kind:
        """The `layer`'s kind of mixer or feed-forward."""
        if names := self._named_kinds(role):
            return find_kind(role, names[0] if len(names) == 1 else names[layer])
        for kind in all_kinds():
            if kind.role == role and kind.built_in and kind.spec.is_selected(self, layer):
                return kind
        return find_kind(role, _DEFAULT_KINDS[role])

    def kinds(self) -> list[Kind]:
        """Those that some layer has."""
        found = []
        for role in (MIXER, FEED_FORWARD):
            if names := self._named_kinds(role):
                found += [find_kind(role, name) for name in names]
            else:
                found += [self.kind_of(role, layer) for layer in range(self.num_layers)]
        return list(dict.fromkeys(found))

    def _named_kinds(self, role: str) -> Sequence[str]:
        return _listed(self.mixer if role == MIXER else self.feed_forward)

    def is_moe_layer(self, index: int) -> bool:
        if self.feed_forward:
            return bool(self.kind_of(FEED_FORWARD, index).spec.has_experts)
        if not self.num_moe_experts:
            return False
        pattern = self.moe_layer_freq
        return index % pattern == 0 if isinstance(pattern, int) else bool(pattern[index])

    def window_of(self, layer: int) -> int | None:
        """How many earlier tokens a token sees in `layer`, or None for all."""
        pattern = self.window_attn_skip_freq
        if not self.window_size:
            return None
        if isinstance(pattern, int):
            has_window = (layer + 1) % pattern != 0
        else:
            has_window = pattern is None or bool(pattern[layer])
        return self.window_size[0] if has_window else None

    def has_rope(self, layer: int) -> bool:
        pattern = self.no_rope_freq
        if self.position_embedding_type != "rope":
            return False
        if isinstance(pattern, int):
            return (layer + 1) % pattern != 0
        return pattern is None or not pattern[layer]

    def cp_comm_type_of(self, layer: int) -> str:
        """One of `CP_COMM_TYPES`. The layers of multi-token prediction follow the last."""
        names = _listed(self.cp_comm_type) or ["all_gather"]
        name = names[min(layer, len(names) - 1)]
        return "all_gather" if name == "allgather" else name

    def cp_comm_types(self) -> list[str]:
        """Those that some layer has."""
        layers = range(len(_listed(self.cp_comm_type)) or 1)
        return list(dict.fromkeys(map(self.cp_comm_type_of, layers)))


def _listed(names: str | Sequence[str] | None) -> Sequence[str]:
    """A config made in Python may have one bare name, until it is validated."""
    return [names] if isinstance(names, str) else names or ()
