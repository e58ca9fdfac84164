"""The one table of what other programs get wrong about an export. Notices and the docs both come from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from megatron_lite.architecture.model import model_spec
from megatron_lite.config import TransformerConfig
from megatron_lite.convert.megatron.arguments import padded_vocabulary, unrestored_flags


@dataclass(frozen=True)
class Exported:
    """What the table asks about an export. A format fills in what it has.

    Attributes:
        family: The `model_type` in its config.json, or TurboMind's layout.
        common: The family is one of those that the servers' code was read for. Others have code of their own there.
        biases: The groups of linear layers that have a bias.
        replaces_tokenizer: `AutoTokenizer` loads another class than its files ask for.
        text_steps: The types of its tokenizer's normalisers and splitters.
        base_length: The maximum length of an adapter's base model.
    """

    config: TransformerConfig
    family: str = ""
    biases: frozenset[str] = frozenset()
    replaces_tokenizer: bool = False
    text_steps: frozenset[str] = frozenset()
    fp8: bool = False
    adapts_experts: bool = False
    adapts_dense_mlp: bool = False
    saves_embeddings: bool = False
    base_length: int | None = None
    common: bool = field(default=True, kw_only=True)

    @property
    def length(self) -> int:
        return self.config.max_position_embeddings or 0

    @property
    def experts(self) -> bool:
        return model_spec(self.config).has_experts

    @property
    def dense_layers(self) -> bool:
        return not all(layer.feed_forward.sublayer.has_experts for layer in model_spec(self.config).distinct_layers)

    @property
    def gated_without_silu(self) -> bool:
        return self.config.gated_linear_unit and self.config.activation != "silu"

    @property
    def odd_heads(self) -> bool:
        return self.config.num_attention_heads * self.config.kv_channels != self.config.hidden_size

    @property
    def scaling(self) -> str:
        return self.config.rope_scaling_type if self.config.rotary_channels else "none"

    @property
    def short_window(self) -> bool:
        window = self.config.window_size
        return window is not None and not 0 < self.length <= window[0] + 1

    @property
    def stretched_length(self) -> float:
        return self.config.rope_original_max_position_embeddings * self.config.rope_scaling_factor


@dataclass(frozen=True, kw_only=True)
class ReaderLimit:
    """One row. Its notice reads "<reader> <effect> <model>. <way_out>".

    Attributes:
        formats: Values of --format, and "quantize".
        values: What `way_out` leaves open for this export, such as the flags to pass.
    """

    formats: tuple[str, ...]
    reader: str
    effect: str
    model: str
    applies: Callable[[Exported], object]
    way_out: str = "Run it with transformers."
    values: Callable[[Exported], object] | None = None

    def notice(self, exported: Exported) -> str:
        text = f"{self.reader} {self.effect} {self.model}. {self.way_out}"
        if self.values:
            return f"{text.removesuffix('.')}: {self.values(exported)}"
        return text


_FOLDERS = ("hf", "peft", "quantize")
_USE_VLLM = "Run it with vLLM or transformers."
_MERGE = "Export it merged, with --format hf."

LIMITS = (
    ReaderLimit(
        formats=_FOLDERS,
        reader="AutoTokenizer",
        effect="uses Qwen's tokenizer class, whose ids may differ, for",
        model="a qwen2 model with another tokenizer",
        applies=lambda export: export.replaces_tokenizer,
        way_out="Load it with PreTrainedTokenizerFast.from_pretrained.",
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="vLLM and SGLang",
        effect="use SiLU in",
        model="experts with another activation",
        applies=lambda export: export.common and export.gated_without_silu and export.experts,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="vLLM and SGLang",
        effect="refuse",
        model="a dense gated MLP with another activation than SiLU",
        applies=lambda export: export.common and export.gated_without_silu and export.dense_layers,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="vLLM 0.32",
        effect="gives wrong logits for",
        model="a qwen2 model whose heads x head size is not its hidden size",
        applies=lambda export: export.family == "qwen2" and export.odd_heads,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="vLLM",
        effect="ignores the output projection's bias in",
        model="a qwen3 or qwen3_moe model with attention biases",
        applies=lambda export: export.family in ("qwen3", "qwen3_moe") and "projection" in export.biases,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="vLLM",
        effect="has no positions beyond the original length x factor in",
        model="a YaRN model whose maximum length is greater",
        applies=lambda export: export.scaling == "yarn" and export.length > export.stretched_length,
        way_out="Give it that product as --max-model-len.",
        values=lambda export: int(export.stretched_length),
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="ignores",
        model="a sliding window",
        applies=lambda export: export.common and export.short_window,
        way_out="Keep --context-length within the window, or run it with vLLM or transformers.",
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="ignores",
        model="a llama model's MLP biases",
        applies=lambda export: export.family == "llama" and "mlp" in export.biases,
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="ignores",
        model="--yarn-attention-factor",
        applies=lambda export: export.common and export.scaling == "yarn" and export.config.yarn_attention_factor,
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="ignores",
        model="a mixtral model's RoPE scaling",
        applies=lambda export: export.family == "mixtral" and export.scaling != "none",
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="cannot load",
        model="a mixtral model whose heads x head size is not its hidden size",
        applies=lambda export: export.family == "mixtral" and export.odd_heads,
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="leaves the head unloaded in",
        model="a mixtral or qwen3_moe model with tied embeddings",
        applies=lambda export: (
            export.family in ("mixtral", "qwen3_moe") and export.config.share_embeddings_and_output_weights
        ),
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=_FOLDERS,
        reader="SGLang",
        effect="ignores",
        model="a qwen3_moe model's dense layers",
        applies=lambda export: export.family == "qwen3_moe" and export.dense_layers,
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=("hf", "peft"),
        reader="SGLang",
        effect="uses the tanh GELU in",
        model="a gpt2 model with another activation",
        applies=lambda export: export.family == "gpt2" and export.config.activation != "gelu_tanh",
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=("hf", "peft"),
        reader="SGLang",
        effect="uses the embedding as the head of",
        model="a gpt2 model with untied embeddings",
        applies=lambda export: export.family == "gpt2" and not export.config.share_embeddings_and_output_weights,
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=("quantize",),
        reader="SGLang",
        effect="applies no activation in",
        model="a GPT-2 written as an OPT, unless it has ReLU or the exact GELU",
        applies=lambda export: export.family == "opt" and export.config.activation not in ("relu", "gelu"),
        way_out=_USE_VLLM,
    ),
    ReaderLimit(
        formats=("quantize",),
        reader="vLLM",
        effect="rounds the inputs too, unlike transformers and the report, of",
        model="FP8 experts",
        applies=lambda export: export.fp8 and export.experts,
        way_out="Measure its perplexity in vLLM.",
    ),
    ReaderLimit(
        formats=("peft",),
        reader="vLLM, and PEFT with transformers 4,",
        effect="refuse",
        model="an adapter of experts or routers",
        applies=lambda export: export.adapts_experts,
        way_out=_MERGE,
    ),
    ReaderLimit(
        formats=("peft",),
        reader="PEFT before 0.22",
        effect="may mistake for the routed experts'",
        model="an adapter of a dense MLP or a shared expert in an MoE model",
        applies=lambda export: export.experts and export.adapts_dense_mlp,
        way_out="Load it with PEFT 0.22 or later.",
    ),
    ReaderLimit(
        formats=("peft",),
        reader="vLLM",
        effect="refuses",
        model="an adapter of a gpt2 model",
        applies=lambda export: export.family == "gpt2",
        way_out=_MERGE,
    ),
    ReaderLimit(
        formats=("peft",),
        reader="vLLM",
        effect="refuses",
        model="an adapter with trained embeddings or a grown vocabulary",
        applies=lambda export: export.saves_embeddings,
        way_out=_MERGE,
    ),
    ReaderLimit(
        formats=("peft",),
        reader="Every reader",
        effect="keeps the base model's maximum length for",
        model="an adapter trained on longer sequences",
        applies=lambda export: export.base_length and export.length > export.base_length,
        way_out="Export it merged, with --format hf, or raise the base's max_position_embeddings.",
        values=lambda export: export.length,
    ),
    ReaderLimit(
        formats=("gguf",),
        reader="llama.cpp",
        effect="computes the tanh form, which differs by up to 0.0005, for",
        model="the exact GELU",
        applies=lambda export: export.config.activation == "gelu",
        way_out="Its logits are close. For equal ones, train with --openai-gelu.",
    ),
    ReaderLimit(
        formats=("gguf",),
        reader="llama.cpp",
        effect="skips",
        model="a tokenizer's NFC normalisation, as in Qwen",
        applies=lambda export: "NFC" in export.text_steps,
        way_out="Normalise prompts that may have combining marks.",
    ),
    ReaderLimit(
        formats=("gguf",),
        reader="llama.cpp",
        effect="adds a space before a leading space and after each special token, unlike",
        model="a SentencePiece tokenizer.json of the newer (Metaspace) form",
        applies=lambda export: "Metaspace" in export.text_steps,
        way_out="Give it such prompts as ids.",
    ),
    ReaderLimit(
        formats=("turbomind",),
        reader="lmdeploy 0.6.0 to 0.6.3",
        effect="refuse",
        model="layout B",
        applies=lambda export: export.family == "layout B",
        way_out="Use 0.6.4 to 0.7.3.",
    ),
    ReaderLimit(
        formats=("turbomind",),
        reader="lmdeploy",
        effect="overwrites the factor of",
        model="RoPE scaling in layout A",
        applies=lambda export: export.family == "layout A" and export.scaling != "none",
        way_out="Pass rope_scaling_factor to TurbomindEngineConfig by hand.",
        values=lambda export: f"rope_scaling_factor={export.config.rope_scaling_factor}",
    ),
    ReaderLimit(
        formats=("megatron",),
        reader="Megatron-LM's --use-checkpoint-args",
        effect="does not restore",
        model="the norms' epsilon or 1p form, RoPE scaling, QK-norm, a window, layers without RoPE, "
        "a softmax scale, a shared expert's gate or the exact GELU",
        applies=lambda export: unrestored_flags(export.config),
        way_out="Pass these flags too.",
        values=lambda export: " ".join(unrestored_flags(export.config)),
    ),
    ReaderLimit(
        formats=("megatron",),
        reader="Megatron-LM's flags",
        effect="cannot spell",
        model="a linear RoPE factor that is not a whole number",
        applies=lambda export: export.scaling == "linear" and export.config.rope_scaling_factor % 1,
        way_out="Give it to megatron-core's GPTModel as seq_len_interpolation_factor.",
        values=lambda export: export.config.rope_scaling_factor,
    ),
    ReaderLimit(
        formats=("megatron",),
        reader="Megatron",
        effect="counts logits of zero, in its loss and its sampling, for the padding of",
        model="a vocabulary that is not a multiple of 128",
        applies=lambda export: padded_vocabulary(export.config) != export.config.vocab_size,
        way_out="Cut its logits to the true size, or train on until the padding has learned to lose.",
    ),
)


def reader_notices(format: str, exported: Exported) -> list[str]:
    return [limit.notice(exported) for limit in LIMITS if format in limit.formats and limit.applies(exported)]
