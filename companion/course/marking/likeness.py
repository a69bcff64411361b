"""Pairs of submissions whose answers are the same or nearly so. That is something to look at, and no verdict."""

import ast
import re
from collections import Counter, defaultdict
from itertools import combinations
from typing import NamedTuple

from companion.course.source import syntax
from companion.course.source.assignment import Assignment
from companion.course.submissions.answers import Work

# Answers are near if they share this much of their runs of three tokens.
_NEAR, _RUN = 0.7, 3
# Shorter sentences coincide by chance.
_FEWEST_WORDS = 10
_TOKEN = re.compile(r"\w+|[^\w\s]")


class Outline(NamedTuple):
    tokens: tuple[str, ...]
    runs: frozenset[int]


def outlines(assignment: Assignment, work: Work) -> dict[str, Outline]:
    """Each answer without its layout, its comments and its choice of names."""
    tokens = {}
    for question in assignment.questions:
        if own := work.answering(question.name):
            tokens[question.name] = _TOKEN.findall(_anonymous(work.steps[own[-1]].cell.source))
    for name, cells in work.written.items():
        if len(words := re.findall(r"\w+", " ".join(cell.source for cell in cells).casefold())) >= _FEWEST_WORDS:
            tokens[name] = words
    return {
        name: Outline(tuple(each), frozenset(hash(tuple(each[k : k + _RUN])) for k in range(len(each))))
        for name, each in tokens.items()
        if each
    }


def alike(assignment: Assignment, everyone: dict[int, dict[str, Outline]]) -> list[tuple[int, int, list[str]]]:
    """Pairs that share a written answer or over half of the code, those that share the rarest answers first."""
    shared: dict[tuple[int, int], list[str]] = defaultdict(list)
    others: Counter[tuple[int, str]] = Counter()
    for (a, first), (b, second) in combinations(everyone.items(), 2):
        for name in (name for name in first if name in second):
            if len(first[name].runs & second[name].runs) >= _NEAR * len(first[name].runs | second[name].runs):
                shared[a, b].append(name)
                others.update([(a, name), (b, name)])

    def describe(a: int, b: int, name: str) -> str:
        how = "the same" if everyone[a][name].tokens == everyone[b][name].tokens else "nearly the same"
        more = others[a, name] - 1
        return f"{name}: {how}" + f", as in {more} more" * bool(more)

    coding = {question.name for question in assignment.questions}
    pairs = [pair for pair, names in shared.items() if set(names) - coding or 2 * len(names) > len(coding)]
    pairs.sort(key=lambda pair: -sum(1 / others[pair[0], name] for name in shared[pair]))
    return [(a, b, [describe(a, b, name) for name in shared[a, b]]) for a, b in pairs]


def _anonymous(source: str) -> str:
    try:
        tree = ast.parse(syntax.as_python(source))
        nodes = list(ast.walk(tree))
        own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        return re.sub(r"\w+", lambda word: "_" if word[0] in own else word[0], ast.unparse(tree))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source
