"""Compare each host with the other hosts that ran the same jobs.

Runs are compared within a cohort: those of one batch and size, on one day or in the last hour. A cohort gives each of
its hosts some evidence, which adds up over cohorts and days. A fault is the stretch of time with most evidence for it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import chain, pairwise
from math import exp, log, sqrt
from operator import attrgetter
from statistics import median
from typing import Any, Protocol

from msgspec import Struct, structs

from condormeter.model.facts import Cause, Outcome, Run
from condormeter.model.units import END_OF_TIME
from condormeter.text import Words, iso_time

HOST_CAUSES = (
    *(Cause.EXIT_CODE, Cause.SIGNAL, Cause.CANNOT_START, Cause.INPUT_TRANSFER, Cause.OUTPUT_TRANSFER),
    *(Cause.NODE_FAULT, Cause.LOST_CONTACT),
)
"""Those that a broken host can bring about. Other runs that did not complete say nothing of their host."""
_BLACK_HOLE_SHARE = 0.8
"""Of the runs that would succeed elsewhere, a black hole is taken to fail this many."""
_LEAST_FAILURE_RATE = 0.02
_MOST_RUNS_PER_PEER = 5
"""A host's many runs prove little against the few runs of others."""
_BLACK_HOLE_SCORE = 16
"""The logarithm of the likelihood ratio. A healthy host reaches it about once in ten million tries."""
LEAST_FAILED_JOBS, _LEAST_COMPARED_RUNS, _LEAST_CLUSTER_RUNS = 8, 10, 4
_LEAST_PEER_HOSTS, _LEAST_WITNESSES, _WITNESS_SECONDS = 2, 3, 300
_NOTABLE_FAILURES = 4
"""Fewer in a row are mostly chance, and not worth a part of their own."""
_SURVIVAL_FACTOR, _SURVIVAL_SECONDS = 2, 5
"""A job that still runs has got further than the failures once it has lasted this much longer than they usually did."""
_PRIOR_VARIANCE, _PRIOR_RUNS = 0.25, 3
"""What a small cohort's logarithms of run times are taken to vary by."""
_LARGEST_DIFFERENCE = log(20)
_SLOW, _USUAL_HARDWARE_SPREAD = log(1.5), log(1.25)
_SLOW_SIGMAS = 4.5
_SHORTEST_SECONDS = 2


class HostLimits(Protocol):
    """The settings for how soon a black hole is announced."""

    window_seconds: float
    quick_failure_seconds: float
    black_hole_failures: int


class HostVerdict(StrEnum):
    BLACK_HOLE = "black_hole"
    SLOW = "slow"
    OK = "ok"


class HostRun(Struct, gc=False):
    host: str
    cluster: str
    """With its schedd."""
    proc: int
    has_batch_name: bool
    start_time: int
    end_time: int
    outcome: str
    cause: str | None
    seconds: float | None
    core_seconds: float | None
    evidence_id: int | None
    peer_failure_rate: float | None = None
    """None if the run is not compared."""
    black_hole_score: float = 0
    is_owners_failure: bool = False
    """Whatever the host's state: such jobs fail everywhere, or others do well on it."""
    cohort: int = 0

    @property
    def has_failed(self) -> bool:
        return self.cause in HOST_CAUSES


class HostEvidence(Struct, gc=False):
    """Of one host, over the runs that started in some stretch of time."""

    start_time: int = END_OF_TIME
    end_time: int = 0
    runs: int = 0
    failed_runs: int = 0
    failed_core_seconds: float = 0
    compared_runs: int = 0
    """Completed and failed runs whose cohort has such runs on other hosts."""
    compared_failures: int = 0
    """A job that fails again and again on one host counts once, here and above."""
    expected_failures: float = 0
    black_hole_score: float = 0
    timed_runs: int = 0
    timed_cohorts: int = 0
    time_weight: float = 0
    """The sum of the inverse variances of its cohorts' differences in the logarithm of run time."""
    time_sum: float = 0
    time_squares: float = 0
    failing_parts: int = 0
    slow_parts: int = 0
    """How many of its parts speak for each fault. Without one, there is none to look for."""
    victims: tuple[int, ...] = ()
    """The keys of its failed runs, but for those whose batch fails everywhere."""

    @property
    def is_failing(self) -> bool:
        return self.black_hole_score > 0 and 2 * self.compared_failures >= self.compared_runs

    @property
    def relative_run_time(self) -> float | None:
        return exp(self.time_sum / self.time_weight) if self.timed_runs >= 3 else None

    @property
    def slowness_score(self) -> float:
        """It is positive if the run times are nearer to slow than to usual."""
        return self.time_sum - (_SLOW + _USUAL_HARDWARE_SPREAD) / 2 * self.time_weight

    @property
    def is_enough(self) -> bool:
        return self.compared_runs >= _LEAST_COMPARED_RUNS

    def is_black_hole(self, least_failed_jobs: int = LEAST_FAILED_JOBS) -> bool:
        has_failed_most = self.compared_failures >= max(least_failed_jobs, self.compared_runs / 2)
        return has_failed_most and self.black_hole_score >= _BLACK_HOLE_SCORE

    def is_slow(self) -> bool:
        if self.timed_runs < _LEAST_COMPARED_RUNS / 2 or (mean := self.time_sum / self.time_weight) < _SLOW:
            return False
        # Cohorts that disagree more than their own runs do widen the error.
        spread = max(1, (self.time_squares - mean * self.time_sum) / max(1, self.timed_cohorts - 1))
        return (mean - _USUAL_HARDWARE_SPREAD) * sqrt(self.time_weight / spread) >= _SLOW_SIGMAS


class HostFault(Struct):
    verdict: HostVerdict
    evidence: HostEvidence
    """Of the time in which it lasted."""

    def is_during(self, first_time: int, stop_time: int) -> bool:
        return self.evidence.start_time < stop_time and self.evidence.end_time >= first_time

    def words(self) -> Words:
        then = self.evidence
        first, last = (iso_time(time)[:16].replace("T", " ") for time in (then.start_time, then.end_time))
        when = f"From {first} to {last.removeprefix(first[:11])} UTC"
        if self.verdict is HostVerdict.SLOW:
            return (
                f"{when}, {then.timed_runs:,} runs took {then.relative_run_time:.1f} times as long as such "
                f"jobs elsewhere."
            )
        elsewhere = f"Elsewhere, {then.expected_failures / then.compared_runs:.0%} of such jobs failed."
        return [f"{when}, {then.failed_runs:,} of its {then.runs:,} runs failed.", elsewhere]


def run_key(evidence_id: int | None, start_time: int) -> int:
    """Name a run in a way that better evidence seldom changes."""
    return (evidence_id or 0) << 32 | start_time


def start_time_of(key: int) -> int:
    return key & 0xFFFFFFFF


def with_bad_hosts(runs: Sequence[Run], evidence_id: int | None, victims: Container[int]) -> list[Run]:
    """Return a job's runs, with the cause `bad_host` where that is the verdict."""
    return [
        structs.replace(run, cause=Cause.BAD_HOST)
        if run.cause in HOST_CAUSES and run_key(evidence_id, run.start_time) in victims
        else run
        for run in runs
    ]


def cohorts_of(alike: list[HostRun]) -> Iterator[list[HostRun]]:
    """Split the runs of one kind. Without a batch name, a cluster is the best sign that jobs are alike."""
    by_cluster: defaultdict[str, list[HostRun]] = defaultdict(list)
    for run in alike:
        by_cluster["" if run.has_batch_name else run.cluster].append(run)
    yield from (runs for runs in by_cluster.values() if len(runs) >= _LEAST_CLUSTER_RUNS)
    # Many sites submit each job by itself.
    yield [run for runs in by_cluster.values() if len(runs) < _LEAST_CLUSTER_RUNS for run in runs]


def compare_hosts(cohorts: Iterable[list[HostRun]]) -> dict[str, list[HostEvidence]]:
    """Return each host's evidence, in parts: before, during and after its worst stretch of failures."""
    runs_by_host, timings = defaultdict[str, list[HostRun]](list), defaultdict[str, HostEvidence](HostEvidence)
    for number, cohort in enumerate(cohorts):
        _compare_failures(cohort)
        _compare_times(cohort, timings)
        for run in cohort:
            run.cohort = number
            runs_by_host[run.host].append(run)
    found = {}
    for host, runs in runs_by_host.items():
        runs.sort(key=attrgetter("start_time", "end_time", "cluster", "proc"))
        _hear_witnesses(runs)
        parts = [_evidence_of(runs[first:stop]) for first, stop in pairwise(_cuts(runs))]
        longest = max(range(len(parts)), key=lambda place: parts[place].runs - parts[place].failed_runs)
        parts[longest] = joined_evidence([parts[longest], timings[host]])
        has_failed_most = joined_evidence(parts).is_failing
        for part in parts:
            is_notable = has_failed_most or part.compared_failures >= _NOTABLE_FAILURES
            part.failing_parts, part.slow_parts = int(is_notable and part.is_failing), int(part.slowness_score > 0)
        found[host] = parts
    return found


def _hear_witnesses(runs: list[HostRun]) -> None:
    """Clear a host on which one batch alone failed, while others started and completed."""
    first, stop = _best_stretch(run.black_hole_score for run in runs)
    failed = [run for run in runs[first:stop] if run.has_failed]
    if len(failed) < _NOTABLE_FAILURES or len({run.cohort for run in failed}) > 1:
        return
    began, ended = failed[0].start_time, failed[-1].start_time + _WITNESS_SECONDS
    others = [run for run in runs if run.cohort != failed[0].cohort and began <= run.start_time <= ended]
    if sum(run.outcome == Outcome.COMPLETED for run in others) >= max(
        _LEAST_WITNESSES, _BLACK_HOLE_SHARE * len(others)
    ):
        _blame_owner(failed)


def _blame_owner(runs: Iterable[HostRun]) -> None:
    """Their failures say nothing of the host, and must not lengthen its fault."""
    for run in runs:
        run.is_owners_failure = True
        if run.has_failed:
            run.black_hole_score = 0


def _fails_elsewhere(runs: Iterable[HostRun]) -> Callable[[str], bool]:
    """Return a test of whether these runs failed on nearly all hosts other than a given one."""
    balance = Counter[str]()
    for run in runs:
        balance[run.host] += 1 if run.has_failed else -1
    failing = sum(count > 0 for count in balance.values())

    def test(host: str) -> bool:
        peers, failing_peers = len(balance) - (host in balance), failing - (balance[host] > 0)
        return failing_peers >= max(_LEAST_PEER_HOSTS, _BLACK_HOLE_SHARE * peers)

    return test


def _find_broken_submissions(by_host: Mapping[str, list[HostRun]]) -> None:
    """A batch that did well earlier in the day may be broken now, in one cluster or for some time."""
    by_cluster: defaultdict[str, list[HostRun]] = defaultdict(list)
    for run in chain.from_iterable(by_host.values()):
        by_cluster[run.cluster].append(run)
    for runs in (runs for runs in by_cluster.values() if len(runs) > _LEAST_PEER_HOSTS):
        fails_beside = _fails_elsewhere(runs)
        _blame_owner(run for run in runs if run.has_failed and fails_beside(run.host))
    for host, runs in by_host.items():
        failed = [run for run in runs if run.black_hole_score > 0]
        if sum(run.black_hole_score for run in failed) >= _BLACK_HOLE_SCORE:
            began, ended = min(run.start_time for run in failed), max(run.end_time for run in failed)
            then = (run for own in by_host.values() for run in own if began <= run.start_time <= ended)
            _blame_owner(failed if _fails_elsewhere(then)(host) else ())


def _cuts(runs: list[HostRun]) -> list[int]:
    """Set apart a host's worst stretch, and failures at either end, which may belong to another day's fault."""
    cuts, (first, stop) = {0, len(runs)}, _best_stretch(run.black_hole_score for run in runs)
    if first == stop:
        return sorted(cuts)
    sound = [place for place, run in enumerate(runs) if not run.has_failed or run.is_owners_failure]
    if stop - first >= _NOTABLE_FAILURES:
        # A failure that was not compared, as a job's second on this host, belongs to the stretch that it touches.
        cuts.add(max((place + 1 for place in sound if place < first), default=0))
        cuts.add(min((place for place in sound if place >= stop), default=len(runs)))
    return sorted(cuts.union(sound[:1], (place + 1 for place in sound[-1:])))


def _evidence_of(runs: list[HostRun]) -> HostEvidence:
    evidence = HostEvidence(runs[0].start_time, max(run.end_time for run in runs))
    victims = (run for run in runs if run.cause and run.has_failed and not run.is_owners_failure)
    evidence.victims = tuple(run_key(run.evidence_id, run.start_time) for run in victims)
    for run in runs:
        has_failed = run.has_failed
        evidence.runs += run.outcome != Outcome.RUNNING
        if has_failed:
            evidence.failed_runs += 1
            evidence.failed_core_seconds += run.core_seconds or 0
        if run.peer_failure_rate is not None:
            evidence.compared_runs += 1
            evidence.compared_failures += has_failed
            evidence.expected_failures += run.peer_failure_rate
            evidence.black_hole_score += run.black_hole_score
    return evidence


def _compare_failures(cohort: list[HostRun]) -> None:
    """Give each run that has either failed or got further its score."""
    failed = {
        (run.host, run.cluster, run.proc): run
        for run in sorted(cohort, key=attrgetter("start_time"), reverse=True)
        if run.cause and run.has_failed
    }
    survival_seconds = (
        _SURVIVAL_FACTOR * median([run.seconds or 0 for run in failed.values()] or [0]) + _SURVIVAL_SECONDS
    )
    by_host: defaultdict[str, list[HostRun]] = defaultdict(list)
    for run in failed.values():
        by_host[run.host].append(run)
    failures = {host: len(runs) for host, runs in by_host.items()}
    for run in cohort:
        if run.outcome == Outcome.COMPLETED or (
            run.outcome == Outcome.RUNNING and (run.seconds or 0) >= survival_seconds
        ):
            by_host[run.host].append(run)
    # No host has more say than a usual one, so that a second black hole does not hide this one.
    most_runs = max(_MOST_RUNS_PER_PEER, median(map(len, by_host.values()))) if by_host else 0
    say = {host: min(most_runs, len(runs)) for host, runs in by_host.items()}
    failed_say = {host: say[host] * count / len(by_host[host]) for host, count in failures.items()}
    all_runs, all_say, all_failed_say = sum(map(len, by_host.values())), sum(say.values()), sum(failed_say.values())
    doomed_hosts = set()
    for host, runs in by_host.items() if len(by_host) > 1 else ():
        peers, failed_runs = all_runs - len(runs), failures.get(host, 0)
        peer_rate = rate = max(0, all_failed_say - failed_say.get(host, 0)) / (all_say - say[host])
        if peer_rate >= _BLACK_HOLE_SHARE:
            doomed_hosts.add(host)
        elif len(failed) - failed_runs == 1 < peers:  # Any batch can have one real failure.
            peers, rate = peers - 1, 0
        # The next run of the others might have failed.
        rate = min(1, max(_LEAST_FAILURE_RATE, (rate * peers + 0.5) / (peers + 1)))
        weight = min(1, _MOST_RUNS_PER_PEER * peers / len(runs))
        for place, run in enumerate(runs):
            has_failed = place < failed_runs
            likelihood_ratio = 1 + _BLACK_HOLE_SHARE * (1 - rate) / rate if has_failed else 1 - _BLACK_HOLE_SHARE
            run.black_hole_score, run.peer_failure_rate = weight * log(likelihood_ratio), peer_rate
    if failed:
        _blame_owner(run for run in cohort if run.host in doomed_hosts)
        _find_broken_submissions(by_host)


def _compare_times(cohort: list[HostRun], evidence: defaultdict[str, HostEvidence]) -> None:
    """Add to each host's evidence how much longer its completed runs took than the others'."""
    by_host: defaultdict[str, list[float]] = defaultdict(list)
    for run in cohort:
        if run.outcome == Outcome.COMPLETED and run.seconds is not None:
            by_host[run.host].append(log(max(run.seconds, _SHORTEST_SECONDS)))
    logs = [value for values in by_host.values() for value in values]
    log_sum, log_squares = sum(logs), sum(value**2 for value in logs)
    for host, own_logs in by_host.items() if len(by_host) > 1 else ():
        runs, own_sum = len(own_logs), sum(own_logs)
        peers = len(logs) - runs
        own_mean, peer_mean = own_sum / runs, (log_sum - own_sum) / peers
        squares = max(0, log_squares - runs * own_mean**2 - peers * peer_mean**2)
        variance = (squares + _PRIOR_RUNS * _PRIOR_VARIANCE) / (len(logs) - 2 + _PRIOR_RUNS)
        weight = 1 / (variance * (1 / runs + 1 / peers))
        difference = max(-_LARGEST_DIFFERENCE, min(_LARGEST_DIFFERENCE, own_mean - peer_mean))
        own = evidence[host]
        own.timed_runs += runs
        own.timed_cohorts += 1
        own.time_weight += weight
        own.time_sum += weight * difference
        own.time_squares += weight * difference**2


def find_faults(parts: list[HostEvidence]) -> list[HostFault]:
    """Find one host's faults, the latest first."""
    parts = sorted(parts, key=attrgetter("start_time", "end_time"))
    black_holes = _faults(HostVerdict.BLACK_HOLE, parts, attrgetter("black_hole_score"), HostEvidence.is_black_hole)
    slow_times = _faults(HostVerdict.SLOW, parts, attrgetter("slowness_score"), HostEvidence.is_slow)
    return sorted([*black_holes, *slow_times], key=lambda fault: -fault.evidence.end_time)


def present_black_hole(parts: list[HostEvidence], least_failed_jobs: int) -> HostFault | None:
    """Find a black hole that the host's later runs do not show to be over."""
    for place, part in enumerate(parts):
        if (since := joined_evidence(parts[place:])).is_black_hole(least_failed_jobs) and part.black_hole_score > 0:
            return HostFault(HostVerdict.BLACK_HOLE, since)
    return None


def _faults(
    verdict: HostVerdict,
    parts: Sequence[HostEvidence],
    score: Callable[[HostEvidence], float],
    is_fault: Callable[[HostEvidence], bool],
) -> Iterator[HostFault]:
    first, stop = _best_stretch(map(score, parts))
    if first < stop and is_fault(total := joined_evidence(parts[first:stop])):
        yield HostFault(verdict, total)
        yield from _faults(verdict, parts[:first], score, is_fault)
        yield from _faults(verdict, parts[stop:], score, is_fault)


def joined_evidence(parts: Sequence[HostEvidence]) -> HostEvidence:
    start_times, end_times, *amounts, victims = zip(*map(structs.astuple, [HostEvidence(), *parts]), strict=True)
    sums: list[Any] = [*map(sum, amounts), tuple(chain.from_iterable(victims))]
    return HostEvidence(min(start_times), max(end_times), *sums)


def _best_stretch(scores: Iterable[float]) -> tuple[int, int]:
    """Return the slice with the highest sum. It is empty if no score is positive."""
    best, stretch, running, first = 0.0, (0, 0), 0.0, 0
    for index, score in enumerate(scores):
        if running <= 0:
            running, first = 0, index
        if (running := running + score) > best:
            best, stretch = running, (first, index + 1)
    return stretch
