"""Parsers for the few flags whose values have a syntax of their own."""

from __future__ import annotations

import ast

MAX_LAYERS = 100_000
_MAX_EXPRESSION = 10_000


def parse_window(text: str) -> tuple[int, int]:
    """Read "LEFT,RIGHT", or "LEFT" alone."""
    sides = [int(side) for side in text.strip("()[] ").replace(",", " ").split()]
    if len(sides) not in (1, 2):
        raise ValueError("a window is LEFT,0")
    return (sides[0], sides[1] if len(sides) == 2 else 0)


def parse_layer_pattern(text: str) -> int | tuple[int, ...]:
    """Read a period such as "2", or a list expression such as "[0]*3+[1]*5", without running it."""

    def evaluate(node: ast.expr) -> int | tuple[int, ...]:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.List | ast.Tuple):
            items = [evaluate(item) for item in node.elts]
            if all(isinstance(item, int) for item in items):
                return tuple(item for item in items if isinstance(item, int))
        if isinstance(node, ast.BinOp):
            match evaluate(node.left), node.op, evaluate(node.right):
                case tuple(left), ast.Add(), tuple(right) if len(left) + len(right) <= MAX_LAYERS:
                    return left + right
                case (tuple(run), ast.Mult(), int(count)) | (int(count), ast.Mult(), tuple(run)):
                    if max(len(run), 1) * count <= MAX_LAYERS:
                        return run * count
        raise ValueError(f"a pattern is a number, or lists joined by + and *, of at most {MAX_LAYERS} layers")

    try:
        if len(text) > _MAX_EXPRESSION:
            raise SyntaxError
        return evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError('a pattern looks like 2 or "[0]*3+[1]*5"') from None
