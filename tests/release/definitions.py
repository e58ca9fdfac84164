"""Lists each module of a checkout, with the public functions, classes and constants that it defines.

python tests/release/definitions.py RELEASED_CHECKOUT > tests/release/definitions.txt
"""

import ast
import sys
from pathlib import Path


def _defined_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        nodes = [node for target in targets for node in ast.walk(target)]
        return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return []


def definitions(checkout):
    for path in sorted((checkout / "megatron_lite").rglob("*.py")):
        module = ".".join(path.relative_to(checkout).with_suffix("").parts).removesuffix(".__init__")
        names = {name for statement in ast.parse(path.read_text()).body for name in _defined_by(statement)}
        yield " ".join([module, *sorted(name for name in names if not name.startswith("_"))])


if __name__ == "__main__":
    print("\n".join(definitions(Path(sys.argv[1]))))
