"""Conditions on a collection's columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...store.columns import as_text
from ...store.errors import InputError
from ...store.reader import Collection

Where = Mapping[str, Any]
"""By column: a value, a list of allowed values, or {"min": ..., "max": ...} with either end left out."""


def _as(column: str, values: NDArray[Any], value: Any) -> Any:
    """A value from a command line or a query string is text, whatever its column holds."""
    if values.dtype == object:
        return as_text(value)
    try:
        if values.dtype == bool:
            return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]
        return int(value) if values.dtype.kind == "i" and str(value).lstrip("-").isdecimal() else float(value)
    except KeyError, TypeError, ValueError, OverflowError:
        raise InputError(f"The column {column!r} holds {values.dtype} values, and {value!r} is not one.") from None


def matching(collection: Collection, where: Where) -> NDArray[np.bool_]:
    """(row,): whether the row meets every condition."""
    mask = np.ones(len(collection), bool)
    for column, condition in where.items():
        if column not in collection.columns:
            raise InputError(f"{collection.name} has no column {column!r}; it has {', '.join(collection.columns)}.")
        values = collection.column(column)
        if isinstance(condition, Mapping):
            if values.dtype == object or not condition.keys() <= {"min", "max"}:
                raise InputError(f"A range has only min and max, and needs a column of numbers; {column!r} is not so.")
            for end, compare in (("min", np.greater_equal), ("max", np.less_equal)):
                if condition.get(end) is not None:
                    mask &= compare(values, _as(column, values, condition[end]))
        else:
            allowed = {_as(column, values, v) for v in (condition if isinstance(condition, list) else [condition])}
            mask &= np.fromiter(map(allowed.__contains__, values.tolist()), bool, len(values))
    return mask


def parse_conditions(conditions: list[str]) -> dict[str, Any]:
    """From `colour=red`, `size>=2` and `size<=5`. Several values for one column are alternatives."""
    where: dict[str, Any] = {}
    for condition in conditions:
        column, found, value = condition.partition("=")
        end = {">": "min", "<": "max"}.get(column[-1:])
        entry = where.setdefault(column[:-1] if end else column, {} if end else [])
        if not found or isinstance(entry, dict) != bool(end):
            raise InputError(f"Cannot use {condition!r}: give a column either values (a=b) or a range (a>=1, a<=5).")
        entry.update({end: value}) if end else entry.append(value)
    return where
