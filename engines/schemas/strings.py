"""Formats and well-known patterns, in terms that llguidance enforces."""

import re

from sightserve.engines.schemas.flat import Keywords

_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
# A zone is required. A model that has none to copy fills in whatever digits it may.
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:0\d|1[0-4]):(?:00|30|45))"
_UUID = "^H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}$".replace("H", "[0-9a-fA-F]")

# Any other format is an annotation.
FORMATS: dict[str, Keywords] = {
    # llguidance's own allow 29 February in any year, and second 60 in any minute.
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "hostname": {"format": "hostname", "maxLength": 253},
    **{name: {"format": name} for name in ("duration", "email", "ipv4", "ipv6", "uri")},
    "uuid": {"pattern": _UUID.format(version="[0-9a-fA-F]", variant="[0-9a-fA-F]")},
    # Pydantic's names for the versions of UUID.
    **{f"uuid{n}": {"pattern": _UUID.format(version=n, variant="[89abAB]")} for n in range(1, 9)},
}

# Zod's patterns that look ahead, and what says the same without.
_ZOD_PATTERNS: dict[str, Keywords] = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        FORMATS["duration"]
    ),
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$": FORMATS["hostname"],
    r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
    r"[\p{Extended_Pictographic}\p{Emoji_Component}]+$": {
        "pattern": r"^[\p{Extended_Pictographic}\p{Regional_Indicator}]"
        r"[\p{Extended_Pictographic}\p{Emoji_Component}]*$"
    },
}
_ZOD_EMAIL_DOTS = r"^(?!\.)(?!.*\.\.)"  # none at the start, and no two in a row

# Pydantic's patterns for `Decimal` start alike, and then state its limits in one of four ways.
_DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"
_DECIMAL_ENDS = (
    r"\d*\.?\d*$",
    r"\d*\.?\d{0,PLACES}0*$",
    r"(?:\d{0,DIGITS}|(?=[\d.]{1,LENGTH}0*$)\d*\.\d*0*$)",
    r"(?:\d{0,WHOLE}|(?=[\d.]{1,LENGTH}0*$)\d{0,WHOLE}\.\d{0,PLACES}0*$)",
)


def without_look_ahead(pattern: str) -> Keywords | None:
    """What to enforce instead, if the pattern is a known one."""
    if pattern.startswith(_ZOD_EMAIL_DOTS):
        return {"pattern": "^" + pattern.removeprefix(_ZOD_EMAIL_DOTS), "allOf": [FORMATS["email"]]}
    if pattern.startswith(_DECIMAL_START):
        end = pattern.removeprefix(_DECIMAL_START)
        for template in _DECIMAL_ENDS:
            if match := re.fullmatch(re.sub("[A-Z]+", r"(\\d{1,2})", re.escape(template)), end):
                return _decimal(
                    dict(zip(re.findall("[A-Z]+", template), map(int, match.groups()), strict=True))
                )
    return _ZOD_PATTERNS.get(pattern)


def _decimal(limits: dict[str, int]) -> Keywords:
    def number(whole: int | None, places: int | None) -> str:
        before, after = rf"\d{{1,{whole or ''}}}", rf"\.\d{{1,{places or ''}}}"
        return f"0{after}" if whole == 0 else before if places == 0 else f"{before}(?:{after})?"

    if (digits := limits.get("DIGITS")) is not None:
        numbers = [number(whole, digits - whole) for whole in range(digits + 1)]
    else:
        numbers = [number(limits.get("WHOLE"), limits.get("PLACES"))]
    return {"pattern": f"^-?(?:{'|'.join(numbers)})$"}
