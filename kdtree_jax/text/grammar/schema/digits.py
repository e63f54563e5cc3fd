"""Regexes for ranges of whole numbers."""

_DIGITS = "0123456789abcdef"


def naturals(low: int, high: int | None) -> str:
    """In decimal, without leading zeros."""
    shortest = len(str(low))
    longest = shortest if high is None else len(str(high))
    first = fixed_width(str(low), str(high) if high is not None and longest == shortest else None)
    options = [first]
    if high is None:
        options.append(f"[1-9][0-9]{{{shortest},}}")
    elif longest > shortest:
        if longest > shortest + 1:
            options.append(f"[1-9][0-9]{{{shortest},{longest - 2}}}")
        options.append(fixed_width("1".ljust(longest, "0"), str(high)))
    return f"({'|'.join(options)})"


def fixed_width(low: str, high: str | None, base: int = 10) -> str:
    """From `low` to `high`, which have the same width. None is the highest of that width."""
    top = _DIGITS[base - 1]
    high = top * len(low) if high is None else high
    if low == high:
        return low
    if low[0] == high[0]:
        return low[0] + fixed_width(low[1:], high[1:], base)
    width = len(low) - 1
    first, last = _DIGITS.index(low[0]), _DIGITS.index(high[0])
    options = []
    if low[1:] != "0" * width:
        options.append(low[0] + fixed_width(low[1:], None, base))
        first += 1
    if high[1:] != top * width:
        options.append(high[0] + fixed_width("0" * width, high[1:], base))
        last -= 1
    if first <= last:
        rest = f"[{_DIGITS[:base]}]{{{width}}}" if width else ""
        options.append(f"[{_DIGITS[first : last + 1]}]{rest}")
    return f"({'|'.join(options)})"
