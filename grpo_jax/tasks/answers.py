"""Finds the one answer that a completion commits to, in time linear in its length."""

import re
from typing import NamedTuple

from grpo_jax.tasks.numerals import MAX_CHARACTERS, Number, read_number, same_number, tidy

MAX_REPLY = 30_000
"""Only this many characters at the end of a reply are searched."""

_MARKER = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s{0,9}|<answer>|(?<!#)####(?!#)", re.IGNORECASE)
_CLOSING_TAG = re.compile("</answer>", re.IGNORECASE)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]+")
_PHRASE = re.compile(r"\banswer(?:\*\*)?(?: is\b:?| ?[:=])[\s*]{0,9}", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s|, (?=(?:because|since|which|as)\b)")
_NUMERAL = re.compile(
    r"(?:(?<![\w)])[-−]\$?)?(?:\\[dt]?frac\{\d+\}\{\d+\}|(?:\d[\d,]*)?\.?\d+(?:/\d+)?)"
    r"(?:\\?%| (?:thousand|[mb]illion))?"
)
_UNWORKED_SUM = re.compile(r"(?=.*[\d)] ?[-+*×] ?[\d(])[-+*×/\d.,()$ ]+")
_EQUALS = re.compile(r"=|\bequal(?:s| to)\b|(?<=\d) is(?= -?\$?\d)")
_PROSE = re.compile(r"(?<![\\a-z])[a-z]{2,},? [a-z]+", re.IGNORECASE)
_RETRACTION = re.compile(r"\b(?:wrong|incorrect|mistake|error|actually|wait|oops|no[,.])", re.I)
_CONCLUSION = re.compile(r"\b(?:correct|final|instead|therefore|thus|hence|total)", re.I)
_DOUBT = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|could|might|not|if)\b|n't|\?", re.I)
_OR = r"(?:or|alternatively)(?: (?:maybe|perhaps|possibly|else))?"
_OR_BEFORE = re.compile(rf"(?:({_NUMERAL.pattern})[^\d\n.]{{0,20}})?\b{_OR}\W{{0,9}}$", re.I)
_OR_AFTER = re.compile(rf"[^\d\n]{{0,16}}?\b{_OR}\W{{1,9}}?({_NUMERAL.pattern})", re.I)


class _Claim(NamedTuple):
    """A stated answer and its span. The text is empty where the statement is unfinished."""

    text: str
    start: int
    end: int


def final_answer(completion: str) -> str | None:
    """Returns the text of a completion's final answer, or None if it has none or several.

    Anything before `</think>` is left out. In order of preference, the answer is marked by
    `\\boxed{}`, `<answer>` tags or `####`; follows "the answer is"; is the whole reply; or is the
    only number of the last sentence, after any "equals". Of differing answers the last counts
    only if the text before it retracts the earlier one or draws a conclusion.
    """
    reply = _reply(completion)
    claims = _marked(reply)
    after = claims[-1].end if claims else 0
    if not claims or _RETRACTION.search(reply, after):
        claims += _phrased(reply, after)
    if not claims:
        return _unmarked(reply)
    return claims[-1].text if claims[-1].text and _stands_alone(reply, claims) else None


def reference_answer(reference: str) -> str:
    """Returns a worked solution's last marked answer, and any other reference as it is."""
    reference = reference[-MAX_REPLY:]
    claims = _marked(reference) or _phrased(reference, 0)
    return claims[-1].text if claims else reference.strip()


def has_one_marked_answer(completion: str) -> bool:
    claims = _marked(_reply(completion))
    return len(claims) == 1 and bool(claims[0].text)


def tagged_answer(completion: str) -> str:
    """Returns the reply's only marked answer, nothing if it has several, or else all of it."""
    reply = _reply(completion)
    texts = {claim.text for claim in _marked(reply)} or {reply.strip()}
    return texts.pop() if len(texts) == 1 else ""


def number_in_sentence(answer: str) -> Number | None:
    """Returns the only number of an answer that is a sentence, such as "She makes 18 dollars"."""
    starts_with_words = _PROSE.match(answer) and _is_sentence(answer)
    return read_number(tidy(_only_number(answer) or "")) if starts_with_words else None


def _reply(completion: str) -> str:
    reply = completion.rpartition("</think>")[2]
    return reply.partition("<think>")[0][-MAX_REPLY:].rstrip()


def _marked(reply: str, nested: bool = False) -> list[_Claim]:
    claims, position = [], 0
    while marker := _MARKER.search(reply, position):
        start = marker.end()
        if marker[0] == "####":
            text, position = _line_after(reply, start)
            # A Markdown heading has words, and more text below it.
            if position < len(reply) and not _NUMERAL.match(tidy(text[:40]).lstrip("€£¥₹")):
                position = start
                continue
            if position < len(reply) and re.match(r"\d+[.)] \D", text):
                position = start
                continue
        elif marker[0].startswith("<"):
            closing = _CLOSING_TAG.search(reply, start)
            text = reply[start : closing.start()] if closing else ""
            position = closing.end() if closing else len(reply)
        else:
            text, position = _box(reply, start)
        inner = [] if nested else _marked(text, nested=True) or _phrased(text, 0)
        if inner:
            text = inner[-1].text if _stands_alone(text, inner) else ""
        claims.append(_Claim(text.strip(), marker.start(), position))
    return claims


def _line_after(reply: str, start: int) -> tuple[str, int]:
    """Returns the rest of a line, as far as an answer can be long, and where that ends."""
    window = reply[start : start + MAX_CHARACTERS + 9]
    skipped = len(window) - len(window.lstrip())
    line = window[skipped:].partition("\n")[0]
    return line, start + skipped + len(line)


def _box(reply: str, start: int) -> tuple[str, int]:
    if not reply.startswith("{", start):
        word = _UNBRACED.match(reply, start)
        return (word[0], word.end()) if word else ("", start)
    depth = 0
    for brace in _BRACE.finditer(reply, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return reply[start + 1 : brace.start()], brace.end()
    return "", len(reply)


def _phrased(reply: str, start: int) -> list[_Claim]:
    claims = []
    for phrase in list(_PHRASE.finditer(reply, start))[-20:]:
        line, _ = _line_after(reply, phrase.end())
        text = _SENTENCE_END.split(line, maxsplit=1)[0]
        answer = _only_number(text) or text if _is_sentence(text) else text
        claims.append(_Claim(answer.strip(), phrase.start(), phrase.end() + len(text)))
    return claims


def _stands_alone(reply: str, claims: list[_Claim]) -> bool:
    """Whether the last claim is the answer, rather than one of several."""
    last = first = claims[-1]
    if neighbour := _OR_AFTER.match(reply[last.end : last.end + 80]):
        return _agree(neighbour[1], last.text)
    for claim in reversed(claims[-20:-1]):
        if claim.text and not _agree(claim.text, last.text):
            between = reply[claim.end : first.start]
            if _OR_BEFORE.search(between[-60:]) or _DOUBT.match(between.lstrip(" .,$*\n")):
                return False
            cue = between + reply[first.start : first.start + 20]
            return bool(_RETRACTION.search(cue) or _CONCLUSION.search(cue))
        first = claim
    before = reply[max(0, first.start - 60) : first.start]
    neighbour = _OR_BEFORE.search(before) if "or" in before else None
    return not (neighbour and neighbour[1]) or _agree(neighbour[1], last.text)


def _agree(a: str, b: str) -> bool:
    if a == b or max(len(a), len(b)) > MAX_CHARACTERS:
        return a == b
    a, b = tidy(a), tidy(b)
    x, y = read_number(a), read_number(b)
    return same_number(x, y) if x and y else a.replace(" ", "") == b.replace(" ", "")


def _unmarked(reply: str) -> str | None:
    tail = reply[-2 * MAX_CHARACTERS :].strip()
    *earlier, last = [part for part in _SENTENCE_END.split(tail) if part.strip()] or [""]
    if len(last) > MAX_CHARACTERS:
        return None
    if not earlier and not _is_sentence(last):
        return None if _UNWORKED_SUM.fullmatch(last) else last or None
    if earlier and read_number(tidy(earlier[-1])) and not _agree(earlier[-1], last):
        return None  # the end of a list of guesses
    return _only_number(last)


def _is_sentence(text: str) -> bool:
    prose = (_PROSE.search(text) or re.search(r"\d (?:is|equals) ", text)) and "\\text" not in text
    return bool(prose) and read_number(tidy(text)) is None


def _only_number(sentence: str) -> str | None:
    if _DOUBT.search(sentence):
        return None
    rest = _EQUALS.split(sentence)[-1]
    numerals = list(_NUMERAL.finditer(rest))
    if len(numerals) != 1:
        return None
    before, after = rest[: numerals[0].start()], rest[numerals[0].end() :]
    part_of_formula = re.search(r"(?:[\w^{√(]|[-+*/] )$", before) or re.match(
        r"[\w^!}]| ?(?:[-+/*](?: |$)|\\[a-z])", after
    )
    return None if part_of_formula else numerals[0][0]
