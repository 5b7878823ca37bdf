"""The kinds of a column's cells."""

ABSENT, NULL, TEXT, LIST, FALSE, TRUE, OTHER, INTEGER, FLOAT = range(9)


class MissingValue:
    def __repr__(self) -> str:
        return "MISSING"


MISSING = MissingValue()  # a cell whose event lacks the field
