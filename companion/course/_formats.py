"""The versions of everything that we store."""

from collections.abc import Mapping
from typing import Any

# Of sources and student notebooks.
FORMAT = 1
FOLDER_FORMAT = 3
# Our entry in a notebook's metadata.
KEY = "companion"


def require_known(record: Mapping[str, Any], what: str, newest: int = FORMAT) -> None:
    version = record.get("format", 1)
    if type(version) is not int or version < 1:
        raise ValueError(f"{what} has the format {version!r}, which must be a whole number such as {newest}.")
    if version > newest:
        raise ValueError(f"{what} has format {version}, and this release reads up to {newest}. Upgrade dlt-companion.")
