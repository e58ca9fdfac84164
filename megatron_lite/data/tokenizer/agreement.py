"""Whether two tokenizers make the same ids."""

from megatron_lite.data.tokenizer.base import Tokenizer

_PROBE = "The quick brown fox, 1234 times."


def tokenizers_agree(one: Tokenizer, other: Tokenizer) -> bool:
    """Either may have more tokens than the other, such as those of a chat template."""
    shared = range(min(one.vocab_size, other.vocab_size))
    return one.encode(_PROBE) == other.encode(_PROBE) and one.decode(shared) == other.decode(shared)
