"""What a row holds that does not reach the tokens as it was written. The reader counts the rows with each remark."""

from typing import NamedTuple


class Remark(NamedTuple):
    phrase: str  # continues "12 rows ..."
    is_warning: bool = True  # False for what is usually harmless, such as an unused id column


def unused(kind: str, name: object, *, is_warning: bool = False) -> Remark:
    return Remark(f"have the {kind} {str(name)[:40]!r}, which is not used", is_warning)
