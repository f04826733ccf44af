"""The checks of a table and its ids, which all the table operations share.

A negative id is padding: it reads zeros and updates nothing. An id past the end is an error, unless
it is traced, or is in a JAX array and reads a row of NaN. `checkify` reports those.
"""

from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import check, ids


def check_table(table: ArrayLike, name: str = "table") -> Array:
    table = check.ranked(name, table, ("V", "*row"))
    check.within_int32(f"the number of rows in {name}", table.shape[0])
    return table


def check_ids(value: ArrayLike, limit: int | None, *, marks_bad_rows: bool = False) -> Array:
    """`marks_bad_rows` says that an id past the end shows in the result, so need not be read."""
    if limit is None or marks_bad_rows:
        value = ids.checked("ids", value, limit)
    else:
        value = ids.in_range("ids", value, limit)
    check.within_int32("the number of ids", value.size)
    return value


def check_rows(name: str, rows: ArrayLike, ids: Array, table: Array) -> Array:
    return check.shaped(name, rows, (*ids.shape, *table.shape[1:]), "a row of table for each id")
