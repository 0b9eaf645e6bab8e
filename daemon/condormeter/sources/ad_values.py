"""Plain values out of any ClassAd. Job owners control much of an ad, so a costly expression counts as undefined."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from math import inf
from typing import Any

import classad2
import msgspec

from condormeter.model.runs.evidence import SiteValue

EXPRESSION_MARK = "/Expr("
"""How HTCondor's JSON begins a value that is no literal."""
MAX_EXPRESSION_CHARACTERS = 20_000
"""In a file. HTCondor's library walks an expression by recursion, and a much longer one overflows the stack."""
_MAX_EXPANDED_CHARACTERS = 100_000
_MAX_NESTED_REFERENCES = 50
_REGEXP_CHARACTERS = 10_000
"""What a pattern match counts for, since it may backtrack for long."""

_STRING = r'"(?:[^"\\]|\\.)*+"'
_WITHOUT_REFERENCES = re.compile(rf"(?i){_STRING}|\btarget\.\w+|\[\d+\]")
# These make up names, hide references in a nested ad, or multiply the length of a text.
_UNBOUNDED = re.compile(r"(?i)[\[']|\b(?:eval\w*|countmatches|join|replace\w*|regexps|\w*regexpmember)\s*\(")
_GPU_TEST, _MOST_GPUS = re.compile(r"(?i)\bcountMatches\(MY\.RequireGPUs, ?TARGET\.AvailableGPUs\)"), 16
"""condor_submit's own, which evaluates RequireGPUs for each of a machine's GPUs."""
_LONG_IN_A_LINE = re.compile(rf"(?m)^([^=\n]{{1,256}}=)(?! *{_STRING}\s*$).{{{MAX_EXPRESSION_CHARACTERS},}}")
_LONG_IN_JSON = re.compile(rf'"\\?/Expr\((?:[^"\\]|\\.){{{MAX_EXPRESSION_CHARACTERS},}}+"')
_LONG_IN_XML = re.compile(rf"<e>[^<]{{{MAX_EXPRESSION_CHARACTERS},}}+</e>")

_Shape = tuple[float, tuple[tuple[str, int], ...]]
"""A value's own length, and how often it has each word that may name an attribute."""
MAX_TEXT_CHARACTERS = 1024
_MAX_REASON_CHARACTERS = 8192
_NO_VALUE = ("", "none", "<none>")

Values = dict[str, Any]
"""An ad's attributes, by their names in lower case."""
_decode_json = msgspec.json.Decoder().decode


def is_expression(raw_value: object) -> bool:
    return type(raw_value) is str and raw_value.startswith(EXPRESSION_MARK)


def shortened_lines(text: str) -> str:
    return _LONG_IN_A_LINE.sub(r"\1 undefined", text) if len(text) > MAX_EXPRESSION_CHARACTERS else text


def shortened_json(text: str) -> str:
    return _LONG_IN_JSON.sub("null", text) if len(text) > MAX_EXPRESSION_CHARACTERS else text


def shortened_xml(text: str) -> str:
    return _LONG_IN_XML.sub("<un/>", text)


def costly_names(raw_values: Mapping[str, Any]) -> list[str]:
    """Return, in lower case, the attributes that would be too long with all their references written out."""
    lengths: dict[str, float] = {}

    def expanded_length(name: str, depth: int) -> float:
        if name not in lengths:
            lengths[name] = inf  # It stays so for an attribute that refers to itself.
            if depth < _MAX_NESTED_REFERENCES:
                length, references = _shape(raw_values[name])
                lengths[name] = length + sum(
                    count * expanded_length(reference, depth + 1)
                    for reference, count in references
                    if reference in raw_values
                )
        return lengths[name]

    return [
        name
        for name, value in raw_values.items()
        if _has_expression(value) and expanded_length(name, 0) > _MAX_EXPANDED_CHARACTERS
    ]


def _has_expression(raw_value: object) -> bool:
    return EXPRESSION_MARK in str(raw_value) if isinstance(raw_value, list | dict) else is_expression(raw_value)


def _shape(raw_value: Any) -> _Shape:
    if not _has_expression(raw_value):
        return len(str(raw_value)), ()
    if isinstance(raw_value, list):
        shapes = list(map(_shape, raw_value))
        return sum(length for length, _ in shapes), tuple(word for _, words in shapes for word in words)
    is_short = isinstance(raw_value, str) and len(raw_value) <= _MAX_EXPANDED_CHARACTERS
    return _shape_of_expression(raw_value) if is_short else (inf, ())


@lru_cache(maxsize=256)
def _shape_of_expression(text: str) -> _Shape:
    bare = _WITHOUT_REFERENCES.sub(" ", _GPU_TEST.sub(" RequireGPUs " * _MOST_GPUS, text)).lower()
    words = Counter(re.findall(r"[a-z_]\w*", bare))
    length = inf if _UNBOUNDED.search(bare) else len(text) + words["regexp"] * _REGEXP_CHARACTERS
    return length, tuple(words.items())


class UnreadableAdError(ValueError):
    pass


def ad_as_json(ad: classad2.ClassAd) -> str:
    """Convert a whole ad, which is three times faster than a call for each attribute."""
    try:
        return str(ad.printJson())
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


def evaluate(
    ad: classad2.ClassAd, expression: classad2.ExprTree, target: classad2.ClassAd | None = None
) -> SiteValue | None:
    try:
        value = expression.eval(ad, target)
    except classad2.ClassAdException:  # Release 24 raises this for attributes that refer to each other.
        return None
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
    # Undefined and Error pass for integers.
    return value if type(value) in (str, int, float, bool) else None


def raw_values(ad: classad2.ClassAd) -> dict[str, Any]:
    """Return the attributes by the ad's own spelling, with nothing evaluated."""
    return dict(_decode_json(ad_as_json(ad)))


def read_values(ad: classad2.ClassAd, wanted: Iterable[str], *, is_projected: bool = False) -> Values:
    """Return the ad by lower-case name, with the expressions among the `wanted` attributes evaluated.

    Expressions that could cost too much are taken out of the ad, so anything may be evaluated in it afterwards.
    """
    text = ad_as_json(ad)
    values: Values = _decode_json(text)
    has_expressions = EXPRESSION_MARK in text
    if is_projected and not has_expressions and "owner" in values and "clusterid" in values:
        # A schedd spells names as the projection did, but for those that it adds.
        values["servertime"] = values.get("ServerTime")
        return values
    values = {name.lower(): value for name, value in values.items()}
    if has_expressions:
        for name in costly_names(values):
            with suppress(KeyError):  # Python and HTCondor differ on the case of letters beyond ASCII.
                del ad[name]
            values[name] = None
        for name in [name for name, value in values.items() if type(value) is str and is_expression(value)]:
            values[name] = evaluate(ad, classad2.ExprTree(name)) if name in wanted else None
    return values


def disarmed(ad: classad2.ClassAd) -> classad2.ClassAd:
    """Take the costly expressions out of an ad that is evaluated without `read_values`."""
    read_values(ad, ())
    return ad


def amount(value: object) -> float | None:
    return value if (type(value) is int or type(value) is float) and 0 <= value <= 1e12 else None


def text(value: object) -> str | None:
    return value[:MAX_TEXT_CHARACTERS] if type(value) is str and value else None


def reason_text(value: object) -> str | None:
    """Shorten a reason in the middle. A failed transfer's can list many files, and its cause comes last."""
    if type(value) is not str or len(value) <= _MAX_REASON_CHARACTERS:
        return value or None if type(value) is str else None
    return f"{value[: _MAX_REASON_CHARACTERS // 2]}…{value[-_MAX_REASON_CHARACTERS // 2 :]}"


def size_bytes(value: object) -> float | None:
    return float(value) if (type(value) is int or type(value) is float) and 0 <= value <= 1e16 else None


def host_name(slot_name: object) -> str | None:
    return text(slot_name.rpartition("@")[2]) if isinstance(slot_name, str) else None


def dag_name(nodes_log: object) -> str | None:
    return text(posixpath.normpath(nodes_log).removesuffix(".nodes.log")) if isinstance(nodes_log, str) else None


def accounting_group(values: Values) -> str | None:
    group = text(values.get("acctgroup"))
    if group is None and (full_name := text(values.get("accountinggroup"))):
        user = f".{values.get('owner')}"
        group = full_name.removesuffix(user) if full_name.endswith(user) else full_name.rpartition(".")[0]
        if "." not in full_name and full_name != values.get("owner"):
            group = full_name
    return None if group in _NO_VALUE else group
