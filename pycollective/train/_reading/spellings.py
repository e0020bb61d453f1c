"""How cells spell numbers, dates and missing values. The patterns suit both `re` and Arrow."""

MISSING = frozenset(
    ["", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"]
)
BOOLEANS = frozenset(["true", "false"])
OTHER_MARK = {".": ",", ",": "."}
GROUPING = " \u00a0\u202f\u2009'’"  # what separates thousands under either decimal mark
SIGN, EXPONENT = "[-+−]?", "(?:[eE][-+]?[0-9]+)?"


def plain_number(mark: str) -> str:
    """Returns the pattern of the numbers that the parser converts by itself."""
    return f"[-+]?(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+){EXPONENT}"


def number(mark: str) -> str:
    """Returns the pattern of a number with this decimal mark, and any separators of thousands."""
    groups = f"(?:[{OTHER_MARK[mark]}][0-9]{{3}})+|(?:[{GROUPING}][0-9]{{3}})+"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" * (mark == ".")
    whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}){lakhs}"
    return f"{SIGN}(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+){EXPONENT}"


NUMBER = f"(?:{number('.')}|{number(',')})"

_CURRENCY = (
    "(?:[A-Z]{0,3}[$¢£¥฿₠-₿＄￡￥￦円元원]|(?:Rs|Rp|kr|Fr)[.]?|zł|Kč"
    "|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|INR|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|NZD|SGD|HKD|KRW|RUB)"
)
_UNIT = "(?:[%‰]|°[CF]?|[km]?g|[kcm]?m|m?s|min|h|ml|lbs?|[kKMG]B)"
_DECIMAL = f"{SIGN}[0-9]+(?:[.,][0-9]+)+"
_GAP = "[ \u00a0\u202f]"
# A number with something that has to be removed first: $12, 12 kg, 12%, (12), 12- or '12.
AMOUNT = "|".join(
    [
        rf"\(?{SIGN}{_CURRENCY}{_GAP}*\(?{NUMBER}[kKMB]?\)?",
        rf"\(?{NUMBER}{_GAP}?(?:{_CURRENCY}|{_UNIT})\)?",
        f"{NUMBER}{_GAP}[^0-9 ]{{1,3}}",
        f"{_DECIMAL}{_GAP}?[A-Za-z/]+|[A-Z]{{3}}{_GAP}{_DECIMAL}",
        rf"\({NUMBER}\)|{NUMBER}-|'{NUMBER}",
        f"{SIGN}(?i:inf|infinity)",
    ]
)

_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)[.]?"
)
_DAY, _YEAR = "[0-9]{1,2}(?:st|nd|rd|th|[.])?", "(?:[0-9]{4}|[0-9]{2})"
_DAYS = [
    "[0-9]{4}[-/.年][0-9]{1,2}[-/.月][0-9]{1,2}日?",
    f"[0-9]{{1,2}}[-/][0-9]{{1,2}}[-/]{_YEAR}",
    "[0-9]{1,2}[.] ?[0-9]{1,2}[.] ?[0-9]{4}|[0-9]{2}[.][0-9]{2}[.][0-9]{2}",  # but not 1.2.10
    f"{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
    f"{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    f"[0-9]{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}",
]
DATE = (
    f"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>{'|'.join(_DAYS)})"
    "(?:(?:T|,? +)(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])"
    "(?::(?P<second>[0-5][0-9](?:[.,][0-9]+)?))?"
    f"(?:{_GAP}?(?P<half>[AaPp])[.]?[Mm][.]?)? ?(?:Z|UTC|GMT)?"
    "(?:(?P<sign>[-+])(?P<zone_hour>[0-9]{2}):?(?P<zone_minute>[0-9]{2})?)?)?"
)
