"""Each way to join our tensors is built here by plain torch calls, apart from the code that takes it apart."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import TransformerConfig
from megatron_lite.convert.huggingface.family import Family, Weight
from megatron_lite.layout import Box

EXPERTS, COLUMNS = 2, 3


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shares=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    groups=st.integers(1, 3),
    form=st.sampled_from([{}, {"transposed": True}, {"unit_dim": True}]),
    stacked=st.booleans(),
    alternating=st.booleans(),
    data=st.data(),
)
def test_parts_are_read_from_and_written_to_their_places(shares, groups, form, stacked, alternating, data):
    shares = [1] * len(shares) if alternating else shares
    ours, per_expert = {}, []
    for expert in range(EXPERTS if stacked else 1):
        parts = [torch.randn(groups * share, COLUMNS) for share in shares]
        ours |= {f"layers.0.experts.{expert}.part{n}": part for n, part in enumerate(parts)}
        joined = torch.cat([part.chunk(groups)[group] for group in range(groups) for part in parts])
        per_expert.append(joined.t() if "transposed" in form else joined[:, None] if form else joined)
    theirs = torch.stack(per_expert) if stacked else per_expert[0]

    grouping = {"alternating": True} if alternating else {"groups": lambda _: groups}
    rows = [
        Weight(f"layers.{{}}.experts.{{}}.part{n}", "all", (n, len(shares)), stacked=stacked, **form, **grouping)
        for n in range(len(shares))
    ]
    family, rebuilt = Family("toy", "Toy", {}, (), tuple(rows)), torch.zeros(theirs.shape)
    shapes = {name: tuple(tensor.shape) for name, tensor in ours.items()}
    for name, tensor in ours.items():
        (location,) = family.locations(name, shapes, TransformerConfig(num_moe_experts=EXPERTS))
        assert location.shape == theirs.shape
        start = data.draw(st.integers(0, len(tensor) - 1))
        box = Box((start, 1), (data.draw(st.integers(start + 1, len(tensor))), COLUMNS))
        assert torch.equal(location.read(lambda region: theirs[region.slices], box), tensor[box.slices])
        location.fill(rebuilt, lambda out, tensor=tensor: out.copy_(tensor))
    assert torch.equal(rebuilt, theirs)
