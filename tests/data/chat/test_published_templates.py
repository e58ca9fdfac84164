"""The templates of published models, as the `trl` package ships them."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from megatron_lite.data import ByteTokenizer, with_chat_template
from megatron_lite.data.tokenizer import HuggingFaceTokenizer

pytestmark = pytest.mark.download

# What ends a call, what ends the last reply, and whether the template has a form for reasoning.
TEMPLATES = {
    "qwen2_5": ("</tool_call><|im_end|>", "<|im_end|>", False),
    "qwen3": ("</tool_call><|im_end|>", "<|im_end|>", True),
    "qwen3_5_think": ("</tool_call><|im_end|>", "<|im_end|>", True),
    "qwen3_coder": ("</tool_call><|im_end|>", "<|im_end|>", False),
    "llama3_1": ("}<|eot_id|>", "<|eot_id|>", False),
    "mistral_medium_3_5": ("}<|endoftext|>", "<|endoftext|>", True),
    "deepseekv3": ("sentence\uff5c>", "sentence\uff5c>", False),
    "deepseekv4_1_flash": ("sentence\uff5c>", "sentence\uff5c>", True),
    "glm4moe": ("</tool_call><|observation|>", "<|user|>", True),
    "glm5_3": ("</tool_call><|observation|>", "<|user|>", True),
    "gemma4_v10": ("<tool_call|><|tool_response>", "<turn|>", True),
    "gptoss": ("}<|call|>", "<|return|>", True),
}
CALL = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
MESSAGES = [
    {"role": "system", "content": "PROMPT"},
    {"role": "user", "content": "PROMPT"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Thought 1"},
    {"role": "tool", "content": "PROMPT", "tool_call_id": "call_1"},
    {"role": "assistant", "content": "High.", "reasoning_content": "Thought 2"},
    {"role": "user", "content": "PROMPT"},
    {"role": "assistant", "content": "Low.", "reasoning_content": "Thought 3"},
]
RECORD = {"tools": [{"name": "tide"}], "messages": MESSAGES}


@pytest.fixture
def published(sft):
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs trl's templates: pip install --no-deps trl==1.20.0")
    plain, _ = with_chat_template(ByteTokenizer(), "chatml")
    settings = json.dumps({**plain.settings, "bos_token": "<s>", "eos_token": "<|endoftext|>"}).encode()
    tokenizer = HuggingFaceTokenizer({**plain.files, "tokenizer_config.json": settings}, "bytes")
    folder = Path(trl.origin).parent / "chat_templates"
    return lambda name, **settings: sft([RECORD], str(folder / f"{name}.jinja"), tokenizer, 4096, **settings)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_reply_is_a_target_through_its_terminator(published, name):
    call_end, reply_end, _ = TEMPLATES[name]
    run = published(name)
    [(_, [call, first, last])] = run.conversations()
    assert "tide" in call and "Oban" in call and "\\" not in call and call.endswith(call_end)
    assert "High." in first and "Low." in last and last.endswith(reply_end)
    assert "PROMPT" not in call + first + last
    is_complete = (call + first + last).count("Thought") == 3
    assert any("leaves out the reasoning" in warning for warning in run.warnings) != is_complete


@pytest.mark.parametrize("name", [name for name, (_, _, reasons) in TEMPLATES.items() if reasons])
def test_each_reply_is_trained_once_with_its_reasoning(published, name):
    run = published(name, sft_reasoning_per_reply=True)
    replies = [reply for _, found in run.conversations() for reply in found]
    assert sorted(re.findall(r"Thought \d|Oban|High|Low", reply) for reply in replies) == [
        ["Thought 1", "Oban"],
        ["Thought 2", "High"],
        ["Thought 3", "Low"],
    ]
    assert not any("leaves out" in warning for warning in run.warnings)
