"""Reads numbers as people write them, exactly and without evaluating anything."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

MAX_CHARACTERS = 500

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–‒﹣－", "-")
    | dict.fromkeys("\u00a0\u2009\u202f~\n\t\r", " ")
    | {"⁄": "/", "％": "%", "．": ".", "，": ",", "×": r"\times ", "·": r"\cdot ", "π": r"\pi "}
    | {c: " " + unicodedata.normalize("NFKC", c).replace("⁄", "/") for c in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\displaystyle|\\left\b|\\right\b|\\!|(?<!\\)\\[()\[\]]|\\?\$|`", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b", " "),
        (r"\{,\}", ","),
        (r"\\%", "%"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\^\s*\{?\\circ\}?", "°"),
        (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?<![\w)])\*\*([^*]+)\*\*", r"\1"),
        (r" {2,}", " "),
    ]
]

_INTEGER = r"(?:[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}(?:,\d{3})*|(?:[ ]\d{3})+|(?:['’_]\d{3})+)|\d+)"
_DECIMAL = rf"(?:{_INTEGER}(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:[€£¥₹]|USD|US|Rs\.?)?\ ?(?P<late_sign>-?)
    (?:(?:(?P<whole>\d+)\ ?)?\\frac\ ?(?:\{{\ ?(?P<top>-?{_DECIMAL})\ ?\}}|(?P<top_digit>\d))
            \ ?(?:\{{\ ?(?P<bottom>-?{_DECIMAL})\ ?\}}|(?P<bottom_digit>\d))
      |(?:(?P<before>\d+)\ )?(?P<over>{_DECIMAL})\ ?/\ ?(?P<under>{_DECIMAL})
      |(?P<plain>{_DECIMAL})
            (?:(?:[eE]|\ ?(?:\\times|\\cdot|[x*])\ ?10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})\}}?)?)
    (?P<suffix>(?:[^\d.,].*)?)""",
    re.VERBOSE,
)
_IN_TEXT = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_UNIT = re.compile(r"(?:[^\W\d_]|[ /°€£¥₹¢().'’-]|(?<=[a-z ])\^\{?[23]\}?)*")
_SHORT_UNIT = re.compile(
    r"[kcmn]?[mgsl]|km|h|hr|ft|in|yd|mi|lb|oz|sq|cu|[ap]m|st|nd|rd|th|[kmg]b|hz|kw|of|to|on|at"
)
_CHANGES_THE_VALUE = re.compile(
    r"or|not|maybe|perhaps|least|most|plus|minus|squared|cubed|factorial|pi|sqrt|sin|cos|tan|log"
    r"|half|halves|thirds?|fourths?|fifths?|tenths?|hundredths?|" + "|".join([*_WORDS, *_SCALES])
)
_LEAD_IN = re.compile(r"(?:[^=,;<>]*=|\\approx|≈|about|approximately|exactly) ?", re.IGNORECASE)


class Number(NamedTuple):
    """An exact value. With `percent`, it is the number written before the sign."""

    value: Fraction
    percent: bool = False
    unit: tuple[str, ...] = ()


def tidy(text: str) -> str:
    """Removes what only styles an answer: delimiters, spacing, bold and a final full stop."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda m: f"^{{{m[0].translate(_RAISED)}}}", text)
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(" *").rstrip(".。 *")


def without_text_commands(text: str) -> str:
    for _ in range(2):
        text = _TEXT.sub(r" \1 ", text)
    return " ".join(text.split())


def read_number(text: str) -> Number | None:
    """Returns the one number that a tidied answer states, or None if it is anything else."""
    if len(text) > MAX_CHARACTERS:
        return None
    if text.isdecimal():
        return Number(Fraction(int(text)))
    in_words = "".join(_TEXT.findall(text))
    text = without_text_commands(text).rstrip(".")
    while lead_in := _LEAD_IN.match(text):
        if re.search(r"\b(or|and|not)\b|\\pm|!=", lead_in[0]):
            return None
        text = text[lead_in.end() :]
    if (match := _NUMBER.fullmatch(text)) is None:
        return _spelled(text)
    if (value := _value(match)) is None:
        return None
    return _with_suffix(value, match["suffix"], in_words)


def last_number(text: str) -> Number | None:
    """Returns the last integer or decimal in a text, with its sign."""
    numerals = _IN_TEXT.findall(text[-10_000:].replace("−", "-"))
    return read_number(numerals[-1]) if numerals else None


def same_number(a: Number, b: Number) -> bool:
    """Compares exactly. 25% is also 25 and 0.25; a third is also 0.333333, but not 0.333."""
    if a.unit and b.unit and not {word[0] for word in a.unit} & {word[0] for word in b.unit}:
        return False
    if a.percent != b.percent:
        share, other = (a, b) if a.percent else (b, a)
        if share.value == 100 * other.value:
            return True
    return a.value == b.value or _rounds_to(a.value, b.value) or _rounds_to(b.value, a.value)


def _rounds_to(exact: Fraction, written: Fraction) -> bool:
    """Whether `written` is an endless decimal, rounded at six or more significant digits."""
    if 10**60 % exact.denominator == 0 or 10**30 % written.denominator or written.denominator == 1:
        return False
    places = next(n for n in range(31) if 10**n % written.denominator == 0)
    return abs(written) * 10**places >= 10**5 and round(exact, places) == written


def _value(match: re.Match[str]) -> Fraction | None:
    def decimal(*groups: str) -> Fraction:
        text = next((match[group] for group in groups if match[group]), "0")
        return Fraction(re.sub("[, '’_]", "", text))

    if match["plain"]:
        value = decimal("plain") * Fraction(10) ** int(match["exponent"] or 0)
    elif denominator := decimal("bottom", "bottom_digit", "under"):
        value = decimal("whole", "before") + decimal("top", "top_digit", "over") / denominator
    else:
        return None
    return -value if (match["sign"] == "-") != (match["late_sign"] == "-") else value


def _with_suffix(value: Fraction, suffix: str, in_words: str) -> Number | None:
    """Reads what follows a number: a percent sign, a scale such as `million`, then a unit."""
    suffix, percent = re.subn(r"^ ?(?:%|per ?cent\b)", "", suffix.lower())
    if not _UNIT.fullmatch(suffix):
        return None
    words = re.findall(r"[^\W\d_]+", suffix)
    if words and words[0] in _SCALES:
        value *= 10 ** _SCALES[words.pop(0)]
    if any(map(_CHANGES_THE_VALUE.fullmatch, words)):
        return None
    # One or two letters are variables, as in 2x, unless they are set as text or are a known unit.
    if words and len(words[0]) < 3 and words[0].isascii() and words[0] not in in_words.lower():
        spaced = suffix.startswith(" ") or len(words[0]) == 2
        phrase = suffix.startswith(" a ") and len(words[-1]) > 2
        if not ("°" in suffix or phrase or (spaced and _SHORT_UNIT.fullmatch(words[0]))):
            return None
    return Number(value, bool(percent), tuple(words))


def _spelled(text: str) -> Number | None:
    """Reads `zero` to `ninety-nine`."""
    values = [_WORDS.get(word, -1) for word in re.split("[- ]", text.lower())]
    compound = len(values) == 2 and values[0] >= 20 and 0 < values[1] < 10
    single = len(values) == 1 and values[0] >= 0
    return Number(Fraction(sum(values))) if single or compound else None
