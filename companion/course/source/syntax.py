"""Reading a code cell without running it."""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from IPython.core.inputtransformer2 import TransformerManager

# These magics only measure the code that follows them, or hide its output.
_WRAPPER = re.compile(r"^([ \t]*)(?:%%(?:time|timeit|capture|prun)\b.*|%time +)", re.M)
_INSTALL = re.compile(
    r"^([ \t]*)[%!]?(?:(?:python3?|\{sys.executable\}) -m )?(?:pip3?|conda|mamba|uv pip) +[-a-z].*", re.M
)
_DEFINITION = re.compile(r"^[ \t]*(?:def|class)\s+(\w+)\s*[(:]", re.M)
_FIRST_INDENT = re.compile(r"^([ \t]*)[^\s#]", re.M)
_BLOCK_START = re.compile(r"^(?![\s#)\]}]|(?:else|elif|except|finally)\b|\Z)", re.M)
_FENCED = re.compile(r"^[ \t]*(?:```|~~~).*\n((?s:.*?))^[ \t]*(?:```|~~~)", re.M)
# How many unindented lines a string or a bracket may span, in a cell that has a syntax error.
_LONGEST_OPEN_BLOCK = 40
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

Kind = Literal["import", "definition", "assignment", "simple", "block", "broken"]


@dataclass(frozen=True)
class Statement:
    """One of a cell's outermost statements, or a stretch of it that is not Python."""

    line: int
    text: str
    kind: Kind
    binds: frozenset[str] = frozenset()
    # The globals that it reads, at once or when its functions are called.
    uses: frozenset[str] = frozenset()
    # The objects that it may alter, as in `table[0] = 1` or `table.append(1)`.
    alters: frozenset[str] = frozenset()
    # The names that its functions declare `global`, and so may set when they are called.
    sets_later: frozenset[str] = frozenset()


@lru_cache(maxsize=512)
def as_python(source: str) -> str:
    """The cell with its install commands dropped, and IPython's other syntax spelt as Python."""
    if _parses(source):
        return source
    source = _tidied(source)
    whole = _spelt(source)
    return whole if _parses(whole) else "".join(_blocks(source))


def installs(source: str) -> bool:
    return bool(_INSTALL.search(source)) and not _parses(source)


@lru_cache(maxsize=512)
def parse(source: str) -> ast.Module | None:
    return _parses(as_python(source))


@lru_cache(maxsize=512)
def statements(source: str) -> tuple[Statement, ...]:
    """Their lines are those of `as_python(source)`. A syntax error spoils only the statement that it is in."""
    found: list[Statement] = []
    line = 0
    for block in [as_python(source)] if parse(source) else _blocks(_tidied(source)):
        if tree := _parses(block):
            rows = block.encode().split(b"\n")
            found += [part for node in tree.body for part in _statements(node, rows, line)]
        else:
            found.append(Statement(line + 1, block, "broken", frozenset(_DEFINITION.findall(block))))
        line += block.count("\n")
    return tuple(found)


@lru_cache(maxsize=512)
def essence(source: str) -> str:
    """Equal for two cells that differ only in layout and comments."""
    tree = parse(source)
    try:
        return ast.dump(tree) if tree else " ".join(source.split())
    except RecursionError:
        return source


def bound_names(source: str) -> set[str]:
    """The global names that the cell sets. For a statement with a syntax error, those that it seems to define."""
    return {name for statement in statements(source) for name in statement.binds}


def used_names(source: str) -> set[str]:
    return set(_names(source))


def is_prose(source: str) -> bool:
    """Whether a code cell holds only sentences, comments or strings."""
    if tree := parse(source):
        return all(isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant | ast.Name) for x in tree.body)
    return not _DEFINITION.search(source)


def code_in_text(text: str) -> str:
    """The code that a text cell holds, in fences or bare. Prose gives none."""
    text = "".join(_FENCED.findall(text)) or text
    return text if _DEFINITION.search(text) or (("=" in text or "import " in text) and parse(text)) else ""


@lru_cache(maxsize=512)
def _names(source: str) -> frozenset[str]:
    tree = parse(source)
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)) if tree else frozenset()


def _parsed(source: str) -> ast.Module | str:
    """The tree, or what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error)


def _parses(source: str) -> ast.Module | None:
    tree = _parsed(source)
    return None if isinstance(tree, str) else tree


def _tidied(source: str) -> str:
    """Without pasted prompts, leading indentation, install commands, and magics that wrap code."""
    rows = source.splitlines(keepends=True)
    for transform in TransformerManager().cleanup_transforms:
        rows = transform(rows)
    source = _INSTALL.sub(r"\1pass", _WRAPPER.sub(r"\1", "".join(rows)))
    # Colab's IPython takes the first line's indentation off every line that has it.
    indent = _FIRST_INDENT.search(source)
    return re.sub(f"(?m)^{indent[1]}", "", source) if indent else source


def _spelt(source: str) -> str:
    if _parses(source) or not any(mark in source for mark in "%!?"):
        return source
    try:
        return str(TransformerManager().transform_cell(source))
    except (SyntaxError, ValueError, RuntimeError, MemoryError, IndexError):
        return source


def _blocks(source: str) -> Iterator[str]:
    """Cuts a cell that does not parse at its unindented lines, except inside strings and brackets."""
    pieces: list[str] = []
    for piece in filter(None, _BLOCK_START.split(source)):
        if pieces and pieces[-1].rstrip().rpartition("\n")[2].startswith("@"):
            pieces[-1] += piece
        else:
            pieces.append(piece)
    start = 0
    while start < len(pieces):
        block, after = pieces[start], start + 1
        for end in range(start + 1, min(start + _LONGEST_OPEN_BLOCK, len(pieces)) + 1):
            longer = _spelt("".join(pieces[start:end]))
            fault = _parsed(longer)
            if not isinstance(fault, str):
                block, after = longer, end
            if not (isinstance(fault, str) and re.search("never closed|unterminated triple|EOF", fault)):
                break
        yield block
        start = after


def _statements(node: ast.stmt, rows: list[bytes], offset: int) -> Iterator[Statement]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        # One name at a time, so that `import seaborn, numpy` gives NumPy where there is no seaborn.
        start = f"from {'.' * node.level}{node.module or ''} " if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            yield Statement(offset + node.lineno, f"{start}import {ast.unparse(alias)}", "import", _bound(alias))
        return
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    own = rows[first - 1 : node.end_lineno]
    own[-1] = own[-1][: node.end_col_offset]
    text = b"\n".join(own)[node.col_offset :].decode()
    declared = frozenset(name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names)
    yield Statement(offset + first, text, _kind(node), _bound(node), _globals(node, text), _altered(node), declared)


def _kind(node: ast.stmt) -> Kind:
    is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)
    if isinstance(node, _FUNCTIONS) or (is_assignment and isinstance(getattr(node, "value", None), ast.Lambda)):
        return "definition"
    if is_assignment and _bound(node):
        return "assignment"
    is_simple = is_assignment or isinstance(node, ast.Expr)
    return "simple" if is_simple and not any(isinstance(x, ast.comprehension) for x in ast.walk(node)) else "block"


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.comprehension)):
            waiting += ast.iter_child_nodes(node)


def _bound(statement: ast.AST) -> frozenset[str]:
    names = set()
    for node in _outside_functions(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).split(".")[0])
    return frozenset(names)


def _altered(statement: ast.stmt) -> frozenset[str]:
    targets: list[ast.expr] = []
    for node in _outside_functions(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets += [node.value.func] * isinstance(node.value.func, ast.Attribute)
    # As in `@f.defjvp`.
    targets += [node for node in getattr(statement, "decorator_list", []) if isinstance(node, ast.Attribute)]
    names = set()
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return frozenset(names)


def _globals(statement: ast.stmt, text: str) -> frozenset[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            scopes = [symtable.symtable(text, "cell", "exec")]
    except (SyntaxError, RecursionError, MemoryError):
        return frozenset(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    for scope in scopes:
        scopes += scope.get_children()
    symbols = (symbol for scope in scopes for symbol in scope.get_symbols())
    return frozenset(symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced())
