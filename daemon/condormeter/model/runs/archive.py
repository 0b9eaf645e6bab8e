"""Set the early ads of a job with very many runs aside, so that one more run does not cost as much as all before it."""

from condormeter.model.facts import Job, Run
from condormeter.model.runs.evidence import EarlierRuns, Evidence, Observation
from condormeter.model.runs.reconcile import TOTALS, Policy, add_up, reconcile

_MOST_ATTEMPTS = 100
_KEPT_ATTEMPTS = 20


def split_off_early_ads(evidence: Evidence, job: Job, runs: list[Run], policy: Policy) -> list[Observation]:
    """Take early ads out of `evidence`, if the rest still gives the same job and the same later runs."""
    if len(evidence.observations) <= _MOST_ATTEMPTS or evidence.logs or evidence.restored_runs:
        return []
    start_times = sorted({ad.start_time or 0 for ad in evidence.observations})
    if len(start_times) <= _MOST_ATTEMPTS:
        return []
    # A run is worked out from the attempt before it too, so that attempt's ads stay.
    kept_time, before_time = start_times[-_KEPT_ATTEMPTS - 1 : -_KEPT_ATTEMPTS + 1]
    so_far = Job(**(evidence.earlier.totals if evidence.earlier else {}))
    add_up(so_far, [run for run in runs if run.start_time < before_time], has_ads=True)
    rest = Evidence(
        [ad for ad in evidence.observations if (ad.start_time or 0) >= kept_time],
        earlier=EarlierRuns(before_time, {name: getattr(so_far, name) for name in TOTALS}),
    )
    if reconcile(rest, policy) != (job, [run for run in runs if run.start_time >= before_time]):
        return []
    early = [ad for ad in evidence.observations if (ad.start_time or 0) < kept_time]
    evidence.observations, evidence.earlier = rest.observations, rest.earlier
    return early


def leaves_early_runs_alone(news: Evidence, earlier: EarlierRuns) -> bool:
    has_only_ads = not (news.logs or news.restored_runs or news.restored_job)
    return has_only_ads and all((ad.start_time or 0) > earlier.before_time for ad in news.observations)
