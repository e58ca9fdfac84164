"""Turns flags into a job with nothing left to look up: its first weights, tokenizer, architecture and layout."""
