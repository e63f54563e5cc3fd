"""The patterns of the `format`s that are enforced. JSON Schema makes any other a mere note."""

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"

_DAYS = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[0-9a-zA-Z]([0-9a-zA-Z-]{0,61}[0-9a-zA-Z])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    options = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):
        head = f"({group}:){{{before}}}:" if before else "::"
        after = 7 - before
        options.append(f"{head}({group}(:{group}){{0,{after - 1}}})?" if after else head)
        if after >= 2:
            options.append(f"{head}({group}:){{0,{after - 2}}}{_IPV4}")
    return f"({'|'.join(options)})"


def _uri() -> str:
    def character(extras: str = "") -> str:
        return rf"([\w.~!$&'()*+,;={extras}-]|%{_HEX}{{2}})"

    authority = rf"({character(':')}*@)?(\[{_ipv6()}\]|{character()}*)(:\d*)?"
    path = f"{character(':@/')}*"
    location = f"(//{authority}(/{path})?|/?({character(':@')}{path})?)"
    query = f"{character(':@/?')}*"
    return rf"[a-zA-Z][0-9a-zA-Z+.-]*:{location}(\?{query})?(#{query})?"


FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d+W)",
        "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_HOST}|\[{_IPV4}\])",
        "hostname": _HOST,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri(),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}
