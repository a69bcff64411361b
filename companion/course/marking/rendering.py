"""Filling in the pages' templates. Everything is escaped, unless `typeset` has made it safe."""

from functools import cache
from typing import Any

import jinja2

from companion.course._sheets import number
from companion.course.marking.typeset import typeset


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("companion.course.marking"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, typeset=typeset)
    return environment
