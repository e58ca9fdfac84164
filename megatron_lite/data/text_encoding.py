"""The one place where the bytes of a user's file become text: UTF-8, UTF-16 or UTF-32, marked or not."""

import json


def encoding_of(head: bytes) -> str:
    """Python's name for the encoding of a file that starts so. Decoding with it drops any byte-order mark."""
    return json.detect_encoding(head)


def decode_text(content: bytes) -> str:
    return content.decode(encoding_of(content))
