"""The labels of tables. Arrays are matched by position, so two tables whose labels disagree are refused.

Reordering one would be a guess: after `reset_index` on one table alone, it is the positions that are right.
"""

import reprlib
from typing import Any, TypeAlias

from companion._types import Table

# None where there are no labels, as for an array.
Names: TypeAlias = tuple[str, ...] | None


def column_names(name: str, table: Any) -> Names:
    """Those of a frame, or of a list of rows taken from frames."""
    if not isinstance(table, list | tuple):
        return _as_names(getattr(table, "columns", None))
    found = {_as_names(_index(row)) for row in table} - {None}
    if len(found) > 1:
        raise ValueError(f"{name} has rows with different labels. Match them by name with pandas.DataFrame({name}).")
    return next(iter(found), None)


def output_names(y: Any) -> Names:
    """What each of a network's outputs stands for: a named category of the targets, or a column of them."""
    column = named_categories(y)
    return column_names("y", y) if column is None else _as_names(column.categories)


def named_categories(labels: Any) -> Any:
    """A column's `.categories` and `.codes`, if it has categories that are not numbers. Else None."""
    column = getattr(labels, "cat", labels)
    return column if hasattr(column, "categories") and column.categories.dtype.kind not in "biuf" else None


def require_same_names(name: str, found: Names, source: str, expected: Names) -> None:
    if found is None or expected is None or found == expected:
        return
    raise ValueError(
        f"{name} is labelled {reprlib.repr(list(found))}, but {source} has {reprlib.repr(list(expected))}. "
        f"Give {name} the same labels in the same order, or pass an array to match them by position."
    )


def require_same_rows(X: Any, y: Any) -> None:
    of_X, of_y = _index(X), _index(y)
    if of_X is None or of_y is None or of_X.equals(of_y):
        return
    raise ValueError(
        "y has another index than X, or the same in another order. Pass y.loc[X.index] to match their rows by label, "
        "or y.to_numpy() to match them by position."
    )


def _index(table: Any) -> Any:
    index = getattr(table, "index", None)
    # A list has a method of that name.
    return index if isinstance(index, Table) else None


def _as_names(labels: Any) -> Names:
    # As text, since a label may be NaN, which does not equal itself.
    return None if labels is None else tuple(map(str, labels))
