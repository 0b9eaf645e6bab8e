"""The part of the policy that holds runs which leave their cores or GPUs idle, by the site's alert thresholds."""

from collections.abc import Callable, Iterator

from condormeter.model.sizing.holds import HOLD_RULES
from condormeter.outputs.policy.matching import all_of, fits, group_fits, is_covered, is_not_listed, owner_fits
from condormeter.settings.alerts import Override, Thresholds
from condormeter.settings.sections import Settings

_CPU, _CORES = "(RemoteUserCpu + RemoteSysCpu)", "(CpusProvisioned ?: RequestCpus)"
_GPUS = "(GPUsProvisioned ?: RequestGPUs ?: 0)"
_AGE, _ACTIVE = "$(CONDORMETER_SAMPLE_AGE)", "$(CONDORMETER_ACTIVE_SECONDS)"
_NEEDED_CORES = f"max({{1, ceiling({_CPU} / {_ACTIVE})}})"


def hold_lines(settings: Settings) -> Iterator[str]:
    alerts, update_seconds = settings.alerts, settings.condor.cpu_update_seconds

    def limit(name: str, spell: Callable[[Thresholds], object] | None = None) -> str:
        """Return an expression for a threshold. Of the overrides that a job meets and that set it, the last wins."""
        spell = spell or (lambda limits: getattr(limits, name))
        value = str(spell(alerts)).lower()
        for override in (override for override in alerts.overrides if name in override.model_fields_set):
            value = f"ifThenElse({_is_met(override, settings)}, {str(spell(override)).lower()}, {value})"
        return value

    least = f"max({{{limit('grace_seconds')} + {limit('sustained_seconds')}, {update_seconds}}})"
    yield from (
        "# StatsLifetimeStarter is the run's age at its latest CPU sample. A Docker job has none, so its sample is",
        "# taken to be as old as it can be. The suspensions are those of all runs, "
        "which errs on the side of not holding.",
        "CONDORMETER_SAMPLE_AGE = ifThenElse(WantDocker is true, "
        f"time() - JobCurrentStartExecutingDate - {update_seconds}, StatsLifetimeStarter)",
        f"CONDORMETER_ACTIVE_SECONDS = ({_AGE} - (CumulativeSuspensionTime ?: 0))",
        "# The job executes, its sample is of this run and from after any reconnect, and its time to set up is over.",
        "CONDORMETER_IS_JUDGED = "
        + all_of(
            "JobStatus == 2 && JobUniverse == 5 && TransferringOutput isnt true",
            "JobCurrentStartExecutingDate >= JobCurrentStartDate",
            f"{_AGE} <= time() - JobCurrentStartDate && JobCurrentStartExecutingDate + {_AGE} >= ShadowBday",
            f"{_ACTIVE} >= {least}",
            is_not_listed(alerts.exempt_owners, alerts.exempt_groups),
            is_covered(settings.policy),
        ),
    )
    is_stalled = f"{_CPU} < {limit('stalled_cores')} * {_ACTIVE} && ({_GPUS} == 0 || GPUsAverageUsage == 0)"
    has_idle_cores = (
        f"{_CPU} < {limit('low_efficiency')} * {_ACTIVE} * {_CORES} && !({_GPUS} > 0 && {limit('exempt_gpu_jobs')})"
    )
    busy = (
        f'"This run kept ", round(100 * {_CPU} / {_ACTIVE} / {_CORES}), "% of its ", '
        f'ifThenElse({_CORES} == 1, "core", strcat({_CORES}, " cores")), " busy, '
        f'and left the rest idle. "'
    )
    fewer = f'strcat("Set request_cpus = ", {_NEEDED_CORES}, ", unless it has parallel phases that need more.")'
    holds = {
        "stalled": (
            is_stalled,
            '"This run has been idle since its start. Check whether it hangs, or waits for something."',
        ),
        "low_efficiency": (
            has_idle_cores,
            f'strcat({busy}, ifThenElse({_NEEDED_CORES} < {_CORES}, {fewer}, "Find out what it waits for."))',
        ),
        "idle_gpus": (
            f"GPUsAverageUsage < {limit('idle_gpu_efficiency')} * {_GPUS}",
            f'strcat("This run kept ", round(100 * GPUsAverageUsage / {_GPUS}), "% of its ", {_GPUS}, '
            '" GPUs busy, and left the rest idle. Check that the program uses them, or lower request_gpus.")',
        ),
    }
    if settings.alerts.sets_least_waste:
        is_worth_it = f"{_ACTIVE} * {_CORES} - {_CPU} >= 3600 * {limit('min_wasted_core_hours')}"
        holds |= {rule: (all_of(holds[rule][0], is_worth_it), holds[rule][1]) for rule in ("stalled", "low_efficiency")}
    for rule in HOLD_RULES:
        test, reason = holds[rule]
        if (is_on := limit("rules", lambda limits, rule=rule: limits.has_rule(rule))) != "false":  # type: ignore[misc]
            name = f"Condormeter{rule.title().replace('_', '')}"
            yield from (
                "",
                f"SYSTEM_PERIODIC_HOLD_NAMES = $(SYSTEM_PERIODIC_HOLD_NAMES) {name}",
                f"SYSTEM_PERIODIC_HOLD_{name} = ({all_of('$(CONDORMETER_IS_JUDGED)', is_on, test)}) is true",
                f"SYSTEM_PERIODIC_HOLD_{name}_REASON = {reason}",
            )


def _is_met(override: Override, settings: Settings) -> str:
    sources = settings.attributes.tags | settings.attributes.all_text_fields
    conditions = (
        fits(
            f"""({" ".join(sources[name].split())}) ?: "{"none" if name in settings.attributes.tags else ""}\"""",
            patterns,
            "s",
        )
        for name, patterns in override.where.items()
    )
    return all_of(owner_fits(override.owners), group_fits(override.groups), *conditions)
