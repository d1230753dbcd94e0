"""The values of `format` in a JSON schema that Strata enforces. Any other format is only an annotation."""

# llguidance enforces these itself inside JSON strings.
LLGUIDANCE_FORMATS = frozenset(
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
)

_HEX = "[0-9a-fA-F]"
_DAY = "(0[1-9]|1[0-9]|2[0-9])"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX_WORD = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"
_HEX_GROUPS = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


# These match a whole text, in Rust's syntax. They serve for bare text, and for the formats that llguidance lacks.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(([0-9]+[YMWD])+(T([0-9.]+[HMS])+)?|T([0-9.]+[HMS])+)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX_GROUPS}{{7}}|({_HEX_GROUPS}{{0,5}})?::({_HEX_GROUPS}{{0,5}})?",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]*",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},  # pydantic writes these.
}
