"""Which of a notebook's statements an answer depends on."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from companion.course.source.syntax import Statement


class Needs:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self._statements = statements
        # The names of the student's own making, as against those of modules.
        self.own = {name for statement in statements if statement.kind != "import" for name in statement.binds}
        self._makers: dict[str, list[int]] = defaultdict(list)
        for index, statement in enumerate(statements):
            for name in statement.binds | (statement.alters & self.own):
                self._makers[name].append(index)
        # Such as `set_up()`, for the globals that it sets.
        calls = [index for index, statement in enumerate(statements) if statement.kind != "definition"]
        for setter in (statement for statement in statements if statement.sets_later):
            callers = [index for index in calls if self.names(statements[index].uses) & setter.binds]
            for name in setter.sets_later:
                self._makers[name] += callers

    def names(self, start: Iterable[str], provided: Collection[str] = ()) -> set[str]:
        """The names in `start`, and all that they need in turn, short of those that are provided."""
        found: set[str] = set()
        waiting = list(start)
        while waiting:
            name = waiting.pop()
            if name not in found and name not in provided:
                found.add(name)
                waiting += [used for index in self._makers.get(name, ()) for used in self._statements[index].uses]
        return found

    def positions(self, start: Iterable[str], provided: Collection[str] = ()) -> set[int]:
        """Of the statements that make those names."""
        return {index for name in self.names(start, provided) for index in self._makers.get(name, ())}
