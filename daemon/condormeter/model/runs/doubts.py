"""An ad is its owner's word. Find what in it contradicts the ad itself or better evidence, and put that right.

The best evidence is a witness: an epoch record, which no edit of the queue reaches, or a poll that saw the run on its
slot. A run that has a witness always counts. One without counts only if it could have happened.
"""

from bisect import bisect_left, insort
from itertools import pairwise

from msgspec import structs

from condormeter.model.facts import Basis, Run
from condormeter.model.runs.attempts import booked_end_time
from condormeter.model.runs.evidence import (
    ACTIVE_STATUSES,
    AD_FACTS,
    CLOCK_SLACK_SECONDS,
    JobStatus,
    Observation,
    Source,
    Universe,
    schedd_of,
)
from condormeter.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.text import duration, iso_time

_SLACK_SECONDS = 60
_SUBMITTER_CLOCK_SECONDS = SECONDS_PER_DAY
"""QDate is by the clock of the machine on which condor_submit ran, which may be wrong."""
_LONGEST_MATERIALIZATION_SECONDS = 365 * SECONDS_PER_DAY
_STALLED_SCHEDD_SECONDS = SECONDS_PER_HOUR
"""A schedd books a run's end when it gets round to it, and so can be later than the epoch record."""
LONGEST_POLL_PAUSE_SECONDS = 900
_LONGEST_UNSEEN_SECONDS = 2 * LONGEST_POLL_PAUSE_SECONDS
"""While polls follow each other closely, one of them sees any run that lasts longer."""
_SUBMITTED_ON_HOLD_CODE = 15
_SIZES = {"cores": "cores", "gpus": "GPUs", AD_FACTS["allocated_memory_bytes"].field: "MiB of memory"}
_NO_RUN = dict.fromkeys(("start_time", "execute_time", "shadow_start_time", "last_wall_seconds", "total_wall_seconds"))


def believed_ads(ads: list[Observation]) -> tuple[list[Observation], int]:
    """Return a job's ads without their false claims, and the time before which nothing happened to the job."""
    if len(ads) == 1:
        earliest_time = _earliest_time(ads)
        return [_dated(_possible(ads[0], earliest_time), earliest_time)], earliest_time
    ads, witnesses = _of_one_job(ads), _Witnesses()
    earliest_time, believed = _earliest_time(ads), []
    for ad in sorted(ads, key=lambda ad: (ad.source is not Source.EPOCH, ad.is_stopped, ad.seen_time or 0)):
        believed.append(_dated(witnesses.test(ad, earliest_time), earliest_time))
        witnesses.add(believed[-1])
    return believed, earliest_time


def believed_sighting(ad: Observation, last_seen: Observation | None) -> Observation:
    """Return the ad of a job on a slot. `last_seen` is that of the job which had its id at the poll before."""
    if last_seen is None or last_seen.owner != ad.owner:
        return believed_ads([ad])[0][0]
    witnesses, earliest_time = _Witnesses(), _earliest_time([last_seen])
    witnesses.add(_possible(last_seen, earliest_time))
    return _dated(witnesses.test(ad, earliest_time), earliest_time)


def drop_impossible_runs(runs: list[Run], earliest_time: int) -> str | None:
    """Drop derived runs that cannot have happened, since an owner can submit any totals. Return the doubt."""
    doubt = None
    for run, following in list(pairwise(runs)):
        room_seconds = following.start_time - run.start_time + _SLACK_SECONDS
        if run.basis == Basis.DERIVED and (
            run.start_time < earliest_time or max(run.wall_seconds or 0, run.attempts) > room_seconds
        ):
            runs.remove(run)
            doubt = (
                f"it claims earlier runs of {duration(run.wall_seconds or 0)} from {iso_time(max(0, run.start_time))}, "
                "which do not fit between its submission and its next start"
            )
    return doubt


def drop_unseen_runs(runs: list[Run], ads: list[Observation]) -> str | None:
    """Drop the runs that polls must have seen, and did not. Return the doubt."""
    spans = [(ad.polled_since_time, ad.polled_until_time or 0) for ad in ads if ad.polled_since_time]
    # Another system may tell of a grid job's run only after it.
    if not spans or any(ad.universe == Universe.GRID for ad in ads):
        return None
    doubt, seen_times = None, {ad.start_time for ad in ads if _is_witness(ad)}
    for run in [run for run in runs if run.start_time not in seen_times]:
        polled_seconds = max(min(until, run.end_time) - max(since, run.start_time) for since, until in spans)
        if polled_seconds > run.attempts * _LONGEST_UNSEEN_SECONDS:
            runs.remove(run)
            doubt = f"it claims a run of {duration(run.wall_seconds or 0)} from {iso_time(run.start_time)}"
            doubt += ", which no poll saw"
    return doubt


def _doubted(ad: Observation, doubt: str | None, **believed: object) -> Observation:
    return structs.replace(ad, doubt=ad.doubt or doubt, **believed)


def _is_witness(ad: Observation) -> bool:
    return not ad.counted_elsewhere and (
        ad.source is Source.EPOCH or (ad.status in ACTIVE_STATUSES and ad.source is not Source.HISTORY)
    )


def _of_one_job(ads: list[Observation]) -> list[Observation]:
    """Keep one owner's ads. Releases up to 1.1.0 filed an ad under any GlobalJobId that it claimed."""
    if len({ad.owner for ad in ads} - {None}) > 1:
        own = min(ads, key=lambda ad: (not _is_witness(ad), abs(ad.queued_time - (ad.submit_time or 0))))
        ads = [ad for ad in ads if ad.owner in (None, own.owner)]
    schedd = schedd_of(ads)
    return [ad if ad.schedd == schedd else structs.replace(ad, schedd=schedd) for ad in ads]


def _earliest_time(ads: list[Observation]) -> int:
    """Return when the job can first have existed. A witness tells best, as later ads may have been edited."""
    ad = ads[0]
    if len(ads) > 1:
        ad = min(ads, key=lambda ad: (ad.source is not Source.EPOCH, not _is_witness(ad), ad.seen_time or 0))
    claims = [ad.queued_time, (ad.submit_time or 0) - _SUBMITTER_CLOCK_SECONDS, ad.arrived_after_time or 0]
    if _is_witness(ad):
        # To date the submission after the run must not hide that run.
        latest_time = (ad.start_time if ad.source is Source.EPOCH else ad.seen_time) or 0
        claims = [time for time in claims if time <= latest_time + _SLACK_SECONDS]
    return max(claims, default=0) - _SLACK_SECONDS


def _possible(ad: Observation, earliest_time: int) -> Observation:
    """Drop a start that cannot be true from an ad whose run no witness has seen."""
    if ad.source is Source.EPOCH or ad.counted_elsewhere:
        return ad
    start_time, seen_time = ad.start_time, ad.seen_time or 0
    if _is_witness(ad):
        if earliest_time <= start_time <= seen_time + _SLACK_SECONDS if start_time else not ad.shadow_start_time:
            return ad
        times = (time for time in (ad.shadow_start_time, ad.status_time) if time and earliest_time <= time <= seen_time)
        when = "before its submission" if (start_time or 0) < earliest_time else "in the future"
        doubt = f"it claims a start at {iso_time(start_time)}, {when}" if start_time else "it runs, and has no start"
        return _doubted(ad, doubt, start_time=next(times, seen_time))
    if not start_time:
        return ad
    if start_time < earliest_time:
        return _doubted(ad, f"it claims a run from {iso_time(start_time)}, before its submission", **_NO_RUN)
    has_had_a_slot = ad.shadow_starts or ad.host or ad.vacate_time or ad.last_status in ACTIVE_STATUSES
    hold_code = ad.hold_code or ad.last_hold_code
    is_on_first_hold = (
        hold_code == _SUBMITTED_ON_HOLD_CODE and ad.status == JobStatus.REMOVED and ad.last_status == JobStatus.HELD
    )
    if is_on_first_hold or (ad.job_starts == 0 and not has_had_a_slot and ad.universe != Universe.GRID):
        return _doubted(ad, f"it claims a run from {iso_time(start_time)}, and was never started", **_NO_RUN)
    return ad


def _dated(ad: Observation, earliest_time: int) -> Observation:
    """Keep the job's submission and end within its time in the queue."""
    if ad.arrived_after_time and ad.schedd != ad.claimed_schedd:
        ad = _doubted(ad, f"its GlobalJobId names another schedd, {ad.claimed_schedd}")
    entered_time = earliest_time + _SLACK_SECONDS
    least_time = max(ad.arrived_after_time or 0, entered_time - _LONGEST_MATERIALIZATION_SECONDS)
    if ad.submit_time and ad.submit_time < least_time - _SUBMITTER_CLOCK_SECONDS:
        doubt = f"it claims a submission at {iso_time(ad.submit_time)}, before it entered the queue"
        ad = _doubted(ad, doubt, submit_time=entered_time)
    end_time = ad.completion_time or ad.seen_time or entered_time
    if ad.is_final and end_time < earliest_time and not ad.counted_elsewhere:
        time = max(entered_time, ad.seen_time or 0)
        doubt = f"it claims an end at {iso_time(end_time)}, before its submission"
        ad = _doubted(ad, doubt, completion_time=None, seen_time=time, status_time=time)
    return ad


class _Witnesses:
    """The runs of one job that have a witness. Epoch records come first, and then polls in order of time."""

    def __init__(self) -> None:
        self._start_times: list[int] = []
        self._first: dict[int, Observation] = {}
        self._until_times: dict[int, int] = {}

    def add(self, ad: Observation) -> None:
        if _is_witness(ad) and (start_time := ad.start_time):
            if self._first.setdefault(start_time, ad) is ad:
                insort(self._start_times, start_time)
            if ad.source is Source.EPOCH or self._first[start_time].source is not Source.EPOCH:
                self._until_times[start_time] = max(ad.witnessed_time, self._until_times.get(start_time, 0))

    def test(self, ad: Observation, earliest_time: int) -> Observation:
        if ad.source is Source.EPOCH:
            return ad
        witness = self._first.get(ad.start_time or 0) or self._overlapped_by(ad)
        if witness is None:
            claimed_time, ad = ad.start_time, _possible(ad, earliest_time)
            if _is_witness(ad) and ad.start_time != claimed_time and self._start_times:
                # With no start of its own to go by, it is the run that the last poll saw.
                latest = self._first[self._start_times[-1]]
                is_same = ad.start_time == ad.seen_time and latest.source is not Source.EPOCH
                witness = latest if is_same else self._first.get(ad.start_time or 0) or self._overlapped_by(ad)
        if witness is None or (ad.counted_elsewhere and not witness.host):
            return ad
        ad = _as_witnessed(ad, witness)
        return _with_witnessed_end(ad, witness, self._until_times[ad.start_time or 0]) if ad.is_stopped else ad

    def _overlapped_by(self, ad: Observation) -> Observation | None:
        """Find the known run that ends after this ad's start. A job has one run at a time, so it is that run."""
        place = bisect_left(self._start_times, ad.witnessed_time - CLOCK_SLACK_SECONDS)
        if not place or ad.counted_elsewhere or not (ad.start_time or ad.is_stopped):
            return None
        witness = self._first[start_time := self._start_times[place - 1]]
        is_before_its_end = (ad.start_time or 0) < self._until_times[start_time] - CLOCK_SLACK_SECONDS
        # A grid job's dates are another system's, which may revise them.
        return witness if is_before_its_end and witness.universe != Universe.GRID else None


def _as_witnessed(ad: Observation, witness: Observation) -> Observation:
    """Put back what cannot change during a run, as it was first seen."""
    if witness.doubt and not ad.is_stopped:
        ad = _doubted(
            ad, witness.doubt
        )  # A poll's ad replaces the one before it, so an edit that was undone stays known.
    if ad.start_time != witness.start_time:
        claimed_time, seen_time = ad.start_time or 0, witness.start_time or 0
        claim = f"a start at {iso_time(claimed_time)}" if claimed_time else "no start"
        doubt = f"it claims {claim}, and was seen to start at {iso_time(seen_time)}"
        ad = _doubted(ad, doubt if abs(claimed_time - seen_time) > CLOCK_SLACK_SECONDS else None, start_time=seen_time)
    if (ad.queued_time, ad.submit_time) != (witness.queued_time, witness.submit_time):
        doubt = "its GlobalJobId or QDate has changed since it was seen on a slot"
        ad = _doubted(ad, doubt, global_id=witness.global_id, submit_time=witness.submit_time)
    if witness.universe and ad.universe and ad.universe != witness.universe:
        ad = _doubted(ad, "its JobUniverse has changed since it was seen on a slot", universe=witness.universe)
    if witness.remote_pool is not None and ad.remote_pool != witness.remote_pool:
        doubt = f"it claims to have run in the pool {ad.remote_pool}, and was seen in another"
        ad = _doubted(ad, doubt if ad.remote_pool else None, remote_pool=witness.remote_pool)
    if ad.counted_elsewhere:
        doubt = "it claims to be counted as another job, and was seen on a slot"
        ad = _doubted(ad, doubt, counted_elsewhere=False, host=witness.host)
    if witness.universe == Universe.PARALLEL or not (witness.source is Source.EPOCH or witness.has_slot_size):
        return ad
    for field, unit in _SIZES.items():
        claimed, seen = getattr(ad, field), getattr(witness, field)
        if seen and claimed != seen and not ad.awaits_execution:
            # Between two runs, an owner may rightly change a request.
            is_wrong = claimed and (not ad.is_stopped or ad.status == JobStatus.COMPLETED)
            doubt = f"it claims {claimed or 0:.10g} {unit}, and was seen with {seen:.10g}"
            ad = _doubted(ad, doubt if is_wrong else None, machines=witness.machines, **{field: seen})
    return ad


def _with_witnessed_end(ad: Observation, witness: Observation, until_time: int) -> Observation:
    start_time, end_time = ad.start_time or 0, booked_end_time(ad)
    is_too_late = witness.source is Source.EPOCH and end_time > until_time + _STALLED_SCHEDD_SECONDS
    if not is_too_late and end_time >= until_time - 2 * CLOCK_SLACK_SECONDS:
        return ad
    claimed_seconds, seen_seconds = end_time - start_time, until_time - start_time
    # A schedd that has crashed books too little, through no fault of the owner's.
    is_wrong = is_too_late or ((ad.status == JobStatus.COMPLETED or ad.status_ended_the_run) and not ad.reconnects)
    doubt = f"it claims a run of {duration(claimed_seconds)}, and was seen to run for {duration(seen_seconds)}"
    earlier_seconds = max(0.0, (ad.total_wall_seconds or 0) - (ad.last_wall_seconds or claimed_seconds))
    return _doubted(
        ad,
        doubt if is_wrong else None,
        last_wall_seconds=float(seen_seconds),
        total_wall_seconds=earlier_seconds + seen_seconds,
        completion_time=ad.completion_time and until_time,
        seen_time=max(until_time, ad.seen_time or 0),
    )
