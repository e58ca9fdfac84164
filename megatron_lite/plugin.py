"""All that a plug-in needs: a file, given by `--plugin` or installed as an entry point, that adds to the models.

    from megatron_lite.plugin import FeedForward, register_feed_forward

    @register_feed_forward("bilinear")
    class Bilinear(FeedForward):
        def setup(self):
            width = self.spec.hidden_size
            self.left = self.add_column("left", width, 2 * width)
            self.right = self.add_column("right", width, 2 * width)
            self.down = self.add_row("down", 2 * width, width)

        def forward(self, x):
            return self.down(self.left(x) * self.right(x))

Then train with `--plugin bilinear.py --feed-forward bilinear`, in any layout.
"""

from megatron_lite.architecture.kinds.attention import AttentionSpec
from megatron_lite.architecture.option import option
from megatron_lite.architecture.plugins import load_plugin
from megatron_lite.architecture.sublayer import SublayerSpec
from megatron_lite.convert.huggingface import decoder
from megatron_lite.convert.huggingface.families import register_family
from megatron_lite.convert.huggingface.family import Family, Only, Same, Weight
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Init
from megatron_lite.optim.rules.registry import register_update_rule
from megatron_lite.optim.rules.rule import UpdateRule
from megatron_lite.transformer.custom.attention import Attention
from megatron_lite.transformer.custom.sublayers import FeedForward, Mixer
from megatron_lite.transformer.sublayer import register_feed_forward, register_mixer

__all__ = [
    "Attention",
    "AttentionSpec",
    "ConfigError",
    "Family",
    "FeedForward",
    "Init",
    "Mixer",
    "Only",
    "Same",
    "SublayerSpec",
    "UpdateRule",
    "Weight",
    "decoder",
    "load_plugin",
    "option",
    "register_family",
    "register_feed_forward",
    "register_mixer",
    "register_update_rule",
]
