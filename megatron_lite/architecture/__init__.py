"""What a model is, without torch: its settings, the tree of specs that they come to, and the kinds of layer."""

from megatron_lite.architecture import kinds as kinds  # Importing them declares them.
