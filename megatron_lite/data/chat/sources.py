"""Where a chat template's text comes from: a name, a file, or a tokenizer."""

from __future__ import annotations

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from megatron_lite.data.text_encoding import decode_text
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.data.tokenizer.huggingface import SETTINGS_FILE
from megatron_lite.errors import ConfigError, DataError

TEMPLATE_FILE = "chat_template.jinja"
VARIANTS_FOLDER = "additional_chat_templates"
MAX_TEMPLATE_BYTES = 2**20

# Neither format has a place for tools, and to drop them would train on empty replies.
_NO_TOOLS = """\
{%- if tools or messages | selectattr('tool_calls') | list %}
    {{- raise_exception('it has no format for tools and tool calls') }}
{%- endif %}
"""
_CHATML = r"""{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""
_LLAMA3 = r"""{{- bos_token }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' + message['content'] | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}
"""
NAMED_TEMPLATES = {"chatml": _NO_TOOLS + _CHATML, "llama3": _NO_TOOLS + _LLAMA3}


def given_template(name: str) -> str:
    """The template that --chat-template names: one of ours, a Jinja file, a tokenizer_config.json or a folder."""
    if name.lower() in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[name.lower()]
    origin = f"--chat-template {name[:200]}"
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        path = next((path / file for file in (TEMPLATE_FILE, SETTINGS_FILE) if os.path.isfile(path / file)), path)
    is_json = path.name.lower().endswith(".json")
    # A tokenizer_config.json also lists every added token.
    limit = MAX_TEMPLATE_BYTES * (16 if is_json else 1)
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise ValueError(f"it is larger than {limit >> 20} MiB, the limit")
        source = decode_text(content)
        if is_json:
            source = _variants(json.loads(source)["chat_template"])["default"]
    except OSError as error:
        raise ConfigError(
            f"{origin} is not a known name or a readable file ({error.strerror}). Give "
            f"{' or '.join(NAMED_TEMPLATES)}, or the path of a Jinja file."
        ) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it has no 'chat_template' string"
        raise DataError(f"{origin} is not a template: {cause}. Give a Jinja file, saved as UTF-8.") from error
    return source.replace("\r\n", "\n")


def own_templates(tokenizer: HuggingFaceTokenizer) -> dict[str, str]:
    """The tokenizer's templates by name, of which "default" is the usual one."""
    paths = {PurePosixPath(name): content for name, content in tokenizer.files.items()}
    files = {path.stem: content for path, content in paths.items() if str(path.parent) == VARIANTS_FOLDER}
    if TEMPLATE_FILE in tokenizer.files:
        files["default"] = tokenizer.files[TEMPLATE_FILE]
    try:
        decoded = {name: content.decode() for name, content in files.items()}
        return decoded or _variants(tokenizer.settings.get("chat_template"))
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{tokenizer.origin} has a damaged chat template. Restore its files.") from error


def _variants(setting: Any) -> dict[str, str]:
    if not setting:
        return {}
    if isinstance(setting, str):
        return {"default": setting}
    return {entry["name"]: str(entry["template"]) for entry in setting}
