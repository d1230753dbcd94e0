"""Units of memory, and the rounding that sizes and grids need."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

HALF_BYTES = 2  # an fp16 value
WORD_BYTES = 4  # a float or a 32-bit integer


def ceil_div(count: int, unit: int) -> int:
    """Returns how many whole units it takes to hold `count`."""
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    """Returns the smallest multiple of `unit` that is at least `count`."""
    return ceil_div(count, unit) * unit
