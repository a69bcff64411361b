"""Taking one entry of a marker's, from the marking page or from a spreadsheet."""

from collections.abc import Collection

from companion.course._sheets import as_number, is_same
from companion.course.record.columns import YES, Columns
from companion.course.record.people import owners
from companion.course.record.rows import Record


def enter(
    record: Record,
    columns: Columns,
    number: int,
    column: str,
    value: str,
    replacing: Collection[str],
    answer: str | None = None,
) -> None:
    """`value` takes the place of those entries that the marker had before them, which are `replacing`.

    Any other is someone else's, so both are kept. `answer` is the digest of the answer that they saw, if it is known.
    """
    row = record.rows[number]
    if column == columns.counts:
        # A yes or a no cannot be changed in two ways.
        replacing = row.entries(column)
        if value.lower() in YES:
            _unchoose_attempts(record, columns, number)
    # Typing the tests' own points takes an override back, so that a later regrade reaches the question again.
    if column in columns.coding and as_number(value) == row.tested.get(column):
        value = ""
    others = [entry for entry in row.entries(column) if not any(is_same(entry, seen) for seen in (*replacing, value))]
    first, *rivals = *others, value
    for by_column in (row.typed, row.rivals, row.marked_on):
        by_column.pop(column, None)
    if rivals:
        row.rivals[column] = rivals
    if first:
        row.typed[column] = first
        if column in row.answers:
            row.marked_on[column] = row.answers[column] if answer is None else answer


def _unchoose_attempts(record: Record, columns: Columns, number: int) -> None:
    everyone = owners(record, columns)
    for row, owner in zip(record.rows, everyone, strict=True):
        if owner.key == everyone[number].key and row.typed.get(columns.counts, "").lower() in YES:
            del row.typed[columns.counts]
