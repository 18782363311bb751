"""The kinds of token in the Penn Treebank conventions, with the oddities that published caption scores depend on."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple


class Rule(NamedTuple):
    """Group 1 of `pattern` is the token. The rest is context: it counts towards the longest match and is read again."""

    pattern: re.Pattern[str]
    spell: Callable[[str], str]


# Each is cut after its third letter.
TWO_WORDS = ("cannot", "gimme", "gonna", "gotta", "lemme", "wanna")

_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_SINGLE_QUOTES = {**dict.fromkeys("‘‛‹\x91", "`"), **dict.fromkeys("’›\x92", "'")}
_QUOTES = {**_SINGLE_QUOTES, **dict.fromkeys("“«\x93", "``"), **dict.fromkeys('"”»\x94', "''")}
_FRACTIONS = {"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
_CURRENCIES = {"¢": "cents", "£": "#", **dict.fromkeys("¤€₠\x80", "$")}
_ENTITIES = {"&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": "''", "&apos;": "'", "&nbsp;": ""}
_DASHES = dict.fromkeys([*"–—―\x96\x97", "&md;", "&mdash;", "&ndash;"], "--")
_HYPHENS = dict.fromkeys("\u2010\u2011", "-")
SPELLINGS = {**_BRACKETS, **_QUOTES, **_FRACTIONS, **_CURRENCIES, **_ENTITIES, **_DASHES, **_HYPHENS, "…": "..."}

# Abbreviations keep their full stop. These may end a sentence.
_FINAL_ABBREVIATIONS = (
    "al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec ed.d esq est etc ext "
    "feb fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo mon mont neb nev nov oct okla penn "
    "ph.d plc pte ptes pty ptys rd rt sep sept seq sq sr sys tel tenn thu thurs tue tues univ va vt wed wis wisc wyo"
)
# These are ordinary words unless they have a capital.
_STATES = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"
# These lead on to a name.
_TITLES = (
    "a.k.a adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs elec ens ft "
    "gen gov govs hon insp invt jos lieut lt maj messrs mfg mlle mme mr mrs ms msgr mt mtg natl pfc ph pres prof profs "
    "pvt rep reps rev sen sens sfc sgt spc st ste supt supts treas vs wm"
)
# These lead on to a number.
_COUNTERS = "art ca fig figs no nos op pp prop"
# Before one of these, the full stop after a single letter ends a sentence and is not part of an initial.
_OPENERS = (
    "A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Mr. Ms. Now "
    "Once One Other Our She Since So Some Such That The Their Then There These They This We What When While Yet You"
)


def _any_case(words: str) -> str:
    return f"(?ai:{'|'.join(map(re.escape, sorted(words.split(), key=len, reverse=True)))})"


def _capitalised(words: str) -> str:
    return f"(?=[A-Z]){_any_case(words)}"


# `\w` alone would take in fractions, superscripts and Roman numerals.
_NUMERALS = "²³¹¼-¾\u2070\u2074-\u2079\u2080-\u2089\u2150-\u2182\u2460-\u24ff\u2776-\u2793"
_LETTER = rf"[^\W\d_{_NUMERALS}]"
_ALNUM = rf"[^\W_{_NUMERALS}]"
# Accents and the vowel signs of any script belong to their word.
_COMBINING = "".join(chr(code) for code in range(0x370, 0x10000) if unicodedata.category(chr(code))[0] == "M")
_MARK = f"[\u02c2-\u036f{_COMBINING}]"
_STEM = rf"(?:{_LETTER}|{_MARK})(?:{_ALNUM}|{_MARK})*+"
_WORD = rf"{_STEM}(?:[.!?]{_STEM})*+"
_APOSTROPHE = "(?:['’\x92]|&apos;)"
_ANY_APOSTROPHE = "(?:['’\x92`‘‛\x91]|&apos;)"
_CLITIC = rf"{_APOSTROPHE}(?ai:[dms]|ll|re|ve)"
_NOT = rf"[nN]{_ANY_APOSTROPHE}[tT]"
_PART = rf"(?:[dDlLoO]{_ANY_APOSTROPHE}{_ALNUM})?{_ALNUM}++"
_COMPOUND = rf"{_PART}(?:[-_\u058a\u2010\u2011]{_PART})*+"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])++"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,]*+(?:-(?:{_ACRONYM}\.|[A-Za-z0-9]++))++"
_FIRM = r"[A-Z]++(?:(?:&amp;|[+&])[A-Z]++)++"
_SLASHED = r"[A-Za-z0-9]++(?:-[A-Za-z]++){0,2}"
_NAME = r"[A-Za-z][A-Za-z0-9_:.-]*+"
_TAG = rf"""<(?:[!?][A-Za-z-][^\0>]*+|/{_NAME}|{_NAME}(?: ++{_NAME}(?: *= *(?:'[^\0']*'|"[^\0"]*"))?)*+ */?) *>"""
_URL_PATH = r"""[^\0 "<>|()]+[^\0 "<>|(){}.!?,-]"""
_MAILBOX = r"""[^\0 "<>|(){}]"""
_MAIL_HOST = r"""[^\0 "<>|(){}.]++"""
_EYE = r"[-^x=~<>']"


def _respell(token: str) -> str:
    return SPELLINGS.get(token.lower(), token)


def _plain_quotes(token: str) -> str:
    return token.replace("&apos;", "'").translate(str.maketrans(_QUOTES))


def _unbroken(token: str) -> str:
    return token.replace(" ", "\xa0")


def _name_parentheses(token: str) -> str:
    return _unbroken(token).replace("(", "-lrb-").replace(")", "-rrb-")


def _plain_ampersands(token: str) -> str:
    return token.replace("&amp;", "&")


def _rule(token: str, before: str = "", spell: Callable[[str], str] = str) -> Rule:
    return Rule(re.compile(f"({token}){before}"), spell)


RULES = (
    # Contractions: can not, 't is, dog 's, is n't.
    *(_rule(_any_case(word[:3]), _any_case(word[3:])) for word in TWO_WORDS),
    _rule("'[tT]", _any_case("is was")),
    _rule(_WORD, _CLITIC),
    _rule("[A-Za-z]*[A-MO-Za-mo-z]", _NOT),
    _rule(_WORD),
    # Words that keep their apostrophe.
    _rule(rf"{_APOSTROPHE}(?:[nN]{_APOSTROPHE}|[2-9]0[sS]|{_any_case('cause em til till')})"),
    _rule("'[nN]", "(?= )"),
    _rule("[’\x92][nN]"),
    _rule(rf"{_any_case('d dunkin j l ol somethin')}{_APOSTROPHE}"),
    _rule(_any_case("c'mon cont'd. e'er ev'ry li'l nat'l nor'easter o'o s'mores")),
    _rule(rf"[A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}}"),
    _rule(rf"{_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*"),
    _rule(f"[yY]{_APOSTROPHE}", _LETTER),
    _rule(rf"{_APOSTROPHE}\d\d", " "),
    # The web.
    _rule(_TAG, spell=_unbroken),
    _rule(r"""(?i:https?)://[^\0 "<>|(){}]+[^\0 "<>|(){}.!?,-]"""),
    _rule(rf"""(?i:www)\.(?:[^\0 "<>|(){{}}.!?,]++\.)+[A-Za-z]{{2,4}}(?:/{_URL_PATH})?"""),
    _rule(rf"""(?:[^\0 "`'<>|(){{}}.!?$,-_]++\.)+(?i:com|edu|net|org)(?:/{_URL_PATH})?"""),
    _rule(rf"<?[A-Za-z0-9]{_MAILBOX}*@{_MAIL_HOST}(?:\.{_MAIL_HOST})*>?"),
    _rule(rf"@[A-Za-z_][A-Za-z0-9_]*|#(?:{_LETTER}|{_MARK})+"),
    _rule(_any_case(" ".join(name for name in SPELLINGS if name.startswith("&"))), spell=_respell),
    _rule("&#[0-9]+;"),
    # The second half of a contraction.
    _rule(_CLITIC, "[^A-Za-z]", _plain_quotes),
    _rule(_NOT, "[^A-Za-z]", _plain_quotes),
    # Numbers.
    _rule(r"\d\d?[-/]\d\d?[-/]\d{2,4}"),
    _rule(r"[-+]?(?:\d*+(?:[.:,]\d++)++|\d+)"),
    _rule("[⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)"),
    _rule(r"(?:\d{1,4}[- ])?\d{1,4}(?:\\?/|⁄)\d{1,4}", spell=_unbroken),
    _rule(
        r"(?:\([0-9]{2,3}\) ?|\+{0,2}(?:[0-9]{2,4}[- ])?[0-9]{2,4}[- ])[0-9]{3,4}[- ]?[0-9]{3,5}",
        spell=_name_parentheses,
    ),
    _rule(r"[A-Z]*+\$"),
    # Abbreviations.
    _rule(rf"(?:{_any_case(_FINAL_ABBREVIATIONS)}|{_capitalised(_STATES)})\.", ".{0,2}"),
    _rule("[A-Za-z]", rf"\. +(?:{_capitalised(_OPENERS)}|{_TAG}) "),
    # CoreNLP looks at the next caption here, and most captions begin with an opener.
    _rule("[A-Z]", r"\. +\Z"),
    _rule(rf"(?:{_ACRONYM}|{_any_case(_TITLES)}|[A-Za-z])\."),
    _rule(rf"{_any_case(_COUNTERS)}\.", r" ?\d"),
    *(_rule(rf"{word}\.", "[,;:、]", _plain_ampersands) for word in (_WORD, _COMPOUND, _DOTTED_COMPOUND, _FIRM)),
    # Compounds.
    _rule(_any_case(f"{' '.join(_BRACKETS.values())} anti- pro- c++ c# f# s&ls s&p-500")),
    _rule(_COMPOUND),
    _rule(_DOTTED_COMPOUND),
    _rule(_FIRM, spell=_plain_ampersands),
    _rule(rf"{_SLASHED}(?:\\?/{_SLASHED}){{1,2}}"),
    # Punctuation.
    _rule(r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]]", "[^A-Za-z0-9]", _name_parentheses),
    _rule(rf"{_EYE}_{_EYE}|\({_EYE}[_.]?{_EYE}\)", spell=_name_parentheses),
    _rule("-{5,}"),
    _rule(r"-{2,4}|\.{3,5}|\.(?: \.){2,4}", spell=lambda _: ""),
    _rule(r"[?!]+|\*+|(?:\\\*){1,3}|_+|@+|#+|<<|>>|''"),
    _rule("'", "[A-Za-z][^ ]"),
    _rule(_CLITIC, spell=_plain_quotes),
    _rule(_NOT, spell=_plain_quotes),
    _rule("[`‘-‟\x91-\x94‹›«»]{1,2}", spell=_plain_quotes),
)
