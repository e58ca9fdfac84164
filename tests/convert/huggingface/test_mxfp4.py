"""MXFP4 weights, against the dequantiser of `transformers`."""

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatron_lite.convert.huggingface.config_file import ConfigFile
from megatron_lite.convert.huggingface.quantized import split_quantization
from megatron_lite.convert.huggingface.weight_files import find_tensors
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.layout import Box


def random_packed(name, experts, inputs, outputs, scales=(118, 125)):
    generator = torch.Generator().manual_seed(inputs + outputs)
    shape = experts, outputs, inputs // 32
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator),
        f"{name}_scales": torch.randint(*scales, shape, dtype=torch.uint8, generator=generator),
    }


def unpacked(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors")
    file = ConfigFile({"quantization_config": {"quant_method": "mxfp4", **settings}}, "config.json")
    rest, dequantize = split_quantization(file)
    assert not rest.values
    return dequantize(find_tensors(folder))


@pytest.mark.parametrize("box", [Box.whole((3, 96, 10)), Box((1, 31, 3), (2, 65, 8)), Box((2, 40, 9), (3, 41, 10))])
def test_any_region_has_the_bits_that_transformers_finds(box, tmp_path):
    packed = random_packed("w", 3, 96, 10, scales=(0, 252))
    expected = convert_moe_packed_tensors(*packed.values())
    (tensor,) = unpacked(tmp_path, packed).values()
    assert (tensor.layout.shape, tensor.layout.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(tensor.read(box).view(torch.int16), expected[box.slices].view(torch.int16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_scales": None}, "beside a uint8 w_scales"),
        ({"w_scales": torch.zeros(2, 4, 3, dtype=torch.uint8)}, "beside a uint8 w_scales"),
        ({"w_blocks": torch.zeros(2, 4, 2, 16, dtype=torch.int8)}, "must be uint8"),
        ({"w": torch.zeros(2, 64, 4)}, "both packed and not"),
        ({"w_scales": torch.full((2, 4, 2), 255, dtype=torch.uint8)}, "scales too large"),
    ],
)
def test_tensors_that_are_no_mxfp4_are_refused(changes, message, tmp_path):
    tensors = {name: x for name, x in (random_packed("w", 2, 64, 4) | changes).items() if x is not None}
    with pytest.raises(CheckpointError, match=message):
        unpacked(tmp_path, tensors)["w"].read(Box.whole((2, 64, 4)))


def test_an_unknown_setting_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"quantization_config\.block_size = 16"):
        unpacked(tmp_path, random_packed("w", 2, 64, 4), block_size=16)
