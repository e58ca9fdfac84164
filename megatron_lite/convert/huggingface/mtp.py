"""Where a family's files keep multi-token prediction. The family's class in `transformers` does not load it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from megatron_lite.architecture.model import layer_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.engine_weights import EMBEDDING, HEAD
from megatron_lite.convert.huggingface.location import Location

_OURS = re.compile(r"mtp\.layers\.(\d+)\.(\w+)\.(.+)")


@dataclass(frozen=True, kw_only=True)
class MTPTable:
    """In each of their names, `{}` stands for the number of a depth.

    Attributes:
        key: Of config.json: the number of depths. The files may hold fewer, and without the key they decide.
        layer: What the names of a depth's transformer layer start with. They go on as those of any layer do.
        modules: Their names of a depth's other modules, by ours.
        copies: Their names of a depth's copies of the model's embedding and head, by our names of those.
        numbered_on: The numbers go on from the model's last layer. Otherwise they start at 0.
        has_experts: Whether a depth's layer has, even in a model whose own layers have none.
        most_depths: That these names can tell apart.
    """

    key: str
    layer: str
    modules: Mapping[str, str]
    copies: Mapping[str, str] = field(default_factory=dict)
    numbered_on: bool = False
    has_experts: bool = True
    most_depths: int | None = None

    def fits(self, config: TransformerConfig, depths: int) -> bool:
        """Our layer is like the model's last. Theirs has full attention, whatever the model's layers are."""
        last = layer_spec(config, config.num_layers - 1)
        if last.mixer.sublayer.kind == "gated_delta_net":
            return False
        if last.feed_forward.sublayer.has_experts != self.has_experts:
            return False
        return self.most_depths is None or depths <= self.most_depths

    def count_depths(self, config: TransformerConfig, is_stored: Callable[[str], bool], limit: int | None) -> int:
        """How many the files hold, up to `limit`. `is_stored` takes one of their names."""
        depths = 0
        while depths != limit and self.fits(config, depths + 1):
            if not is_stored(self._name(self.modules["eh_proj"], depths, config) + ".weight"):
                break
            depths += 1
        return depths

    def locations(
        self, name: str, shape: tuple[int, ...], config: TransformerConfig, locate: Callable[[str], Iterator[Location]]
    ) -> Iterator[Location]:
        """Of our tensor `name` of some depth. `locate` gives those of a tensor of the model's own layers."""
        parsed = _OURS.fullmatch(name)
        assert parsed, "this is a tensor of multi-token prediction"
        place = int(parsed[1])
        module = parsed[2]
        rest = parsed[3]
        if module != "transformer_layer":
            theirs = f"{self._name(self.modules[module], place, config)}.{rest}"
            yield Location(name=theirs, our_shape=shape, first_row=0, own_rows=shape[0], group_rows=shape[0])
            return
        last = config.num_layers - 1
        for location in locate(f"decoder.layers.{last}.{rest}"):
            inside_layer = location.name.partition(f".{last}.")[2]
            yield replace(location, name=f"{self._name(self.layer, place, config)}.{inside_layer}")

    def copied(self, config: TransformerConfig) -> dict[str, str]:
        """For each of their copies, our name of the original."""
        found = {}
        for place in range(config.mtp_num_layers or 0):
            for ours, theirs in self.copies.items():
                original = EMBEDDING if config.share_embeddings_and_output_weights else ours
                found[self._name(theirs, place, config)] = original
        return found

    def _name(self, theirs: str, place: int, config: TransformerConfig) -> str:
        return theirs.format(config.num_layers + place if self.numbered_on else place)


DEEPSEEK_MTP = MTPTable(
    key="num_nextn_predict_layers",
    layer="model.layers.{}",
    modules={
        "enorm": "model.layers.{}.enorm",
        "hnorm": "model.layers.{}.hnorm",
        "eh_proj": "model.layers.{}.eh_proj",
        "final_layernorm": "model.layers.{}.shared_head.norm",
    },
    copies={
        EMBEDDING: "model.layers.{}.embed_tokens.weight",
        HEAD: "model.layers.{}.shared_head.head.weight",
    },
    numbered_on=True,
)
QWEN3_NEXT_MTP = MTPTable(
    key="num_nextn_predict_layers",
    layer="mtp.layers.{}",
    modules={
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "final_layernorm": "mtp.norm",
    },
    most_depths=1,
)
QWEN3_5_MOE_MTP = replace(QWEN3_NEXT_MTP, key="mtp_num_hidden_layers")
QWEN3_5_MTP = replace(QWEN3_5_MOE_MTP, has_experts=False)
