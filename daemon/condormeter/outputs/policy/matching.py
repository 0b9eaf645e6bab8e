"""Names and patterns as HTCondor's configuration can hold them: as text that only matches, whatever its characters."""

import re
from collections.abc import Sequence

from condormeter.errors import CondormeterError
from condormeter.settings.policy import PolicySettings

_WILDCARDS = re.compile(r"(\*|\?|\[!?[\w-]+\])")


def escaped(text: str) -> str:
    """Return a regular expression for exactly this text. It has only letters, digits and escapes."""
    plain = (
        chr(byte) if chr(byte).isalnum() and byte < 0x80 else f"\\x{byte:02x}" for byte in text.encode(errors="replace")
    )
    return "".join(plain)


def fits(value: str, patterns: Sequence[str], options: str = "is", ending: str = "") -> str:
    """Return a ClassAd expression for whether a text matches any of the settings' shell patterns."""
    if "*" in patterns or not patterns:
        return "true" if patterns else "false"
    choices = "|".join(map(_as_regex, patterns))
    return f'regexp("\\A({choices}){ending}\\z", string({value}), "{options}")'


def _as_regex(pattern: str) -> str:
    parts = _WILDCARDS.split(pattern)
    if any("[" in part for part in parts[::2]):
        raise CondormeterError(f"the pattern {pattern} has brackets that a policy cannot hold; list the names")
    wild = {"*": ".*", "?": "."}
    return "".join(
        wild.get(part, part.replace("!", "^")) if place % 2 else escaped(part) for place, part in enumerate(parts)
    )


def owner_fits(patterns: Sequence[str]) -> str:
    return fits('Owner ?: ""', patterns)


def group_fits(patterns: Sequence[str]) -> str:
    """Without an AcctGroup, the group is the AccountingGroup, which may end in a user's name."""
    own, whole = fits("AcctGroup", patterns), fits('AccountingGroup ?: ""', patterns, ending="([.][^.]+)?")
    return own if own == whole else f"ifThenElse(AcctGroup is undefined, {whole}, {own})"


def is_covered(policy: PolicySettings) -> str:
    chosen = [owner_fits(policy.owners), group_fits(policy.groups)]
    return all_of(*chosen, is_not_listed(policy.exempt_owners, policy.exempt_groups))


def is_not_listed(owners: Sequence[str], groups: Sequence[str]) -> str:
    """As in the settings, a job without a group is in no exempt group."""
    has_group = '(AcctGroup ?: AccountingGroup ?: "") != ""'
    return all_of(f"!{owner_fits(owners)}", f"!({has_group} && {group_fits(groups)})" if groups else "true")


def all_of(*tests: str) -> str:
    return " && ".join(test for test in tests if test not in ("true", "!false")) or "true"
