"""The one source of advice, for reports, jobs, alerts, digests and pages."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from condormeter.model.diagnosis import findings
from condormeter.model.diagnosis.finding import Case, Context, Finding, Mended, ranked
from condormeter.model.diagnosis.profile import Profile


def diagnose(profile: Profile, context: Context) -> list[Finding]:
    """Return at least one finding, the weightiest first."""
    case = Case(profile, context)
    found = [finding for kind in _kinds(is_last_resort=False) if (finding := kind.find(case))]
    found = [Mended(case=case, earlier=old) if old.mending else old for old in found]
    last_resorts = (finding for kind in _kinds(is_last_resort=True) if (finding := kind.find(case)))
    main, asides = [own for own in found if not own.is_aside], [own for own in found if own.is_aside]
    return (ranked(main) or [next(last_resorts)]) + asides


@cache
def _kinds(*, is_last_resort: bool) -> list[type[Finding]]:
    modules = [import_module(f"{findings.__name__}.{module.name}") for module in iter_modules(findings.__path__)]
    own = [
        member
        for module in modules
        for member in vars(module).values()
        if getattr(member, "__module__", "") == module.__name__
    ]
    kinds = [kind for kind in own if isinstance(kind, type) and issubclass(kind, Finding) and "name" in vars(kind)]
    return [kind for kind in kinds if kind.is_last_resort == is_last_resort]
