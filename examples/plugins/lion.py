"""Lion (arXiv 2302.06675) as an update rule: half of AdamW's state, in any layout.

megatron-lite train --plugin examples/plugins/lion.py --optimizer lion --adam-beta2 0.99 --lr 1e-4 ...
"""

from megatron_lite.plugin import UpdateRule, register_update_rule


@register_update_rule("lion")
class Lion(UpdateRule):
    def state_shapes(self, shape):
        return {"average": shape}

    def direction(self, gradient, state, step):
        direction = state["average"].lerp(gradient, 1 - self.config.adam_beta1).sign_()
        state["average"].lerp_(gradient, 1 - self.config.adam_beta2)
        return direction
