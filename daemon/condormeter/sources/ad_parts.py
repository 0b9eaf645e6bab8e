"""The parts of a job ad that take interpreting: which job it is about, its dates and reasons, and its transfers."""

import re
from collections.abc import Container

from condormeter.model.runs.evidence import LAST_TIME, JobStatus, Observation, Source, Universe
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.sources.ad_values import UnreadableAdError, Values, amount, host_name, reason_text, size_bytes
from condormeter.text import duration, iso_time

_STATUS_SLACK_SECONDS = SECONDS_PER_DAY
_WRITING_SLACK_SECONDS = 600
_MAX_POOL_CHARACTERS = 255
_GLOBAL_ID = re.compile(r"(.{1,255})#(\d{1,10})\.(\d{1,10})(?:#(\d{1,10}))?", re.ASCII)
# HTCondor has two sets of these times. Either may be missing, or -1.
_INPUT_STARTS = ("TransferInQueued", "TransferInStarted", "JobCurrentStartTransferInputDate")
_INPUT_ENDS = ("TransferInFinished", "JobCurrentFinishTransferInputDate")
_OUTPUT_STARTS = ("TransferOutQueued", "TransferOutStarted", "JobCurrentStartTransferOutputDate")
_OUTPUT_ENDS = ("TransferOutFinished", "JobCurrentFinishTransferOutputDate")
_SIZES = ("TransferInputStats", "BytesRecvd", "TransferOutputStats", "BytesSent")
TRANSFER_ATTRIBUTES = [*_INPUT_STARTS, *_INPUT_ENDS, *_OUTPUT_STARTS, *_OUTPUT_ENDS, *_SIZES]
_TRANSFER_KEYS = frozenset(map(str.lower, TRANSFER_ATTRIBUTES))
_INPUT_KEYS, _OUTPUT_KEYS = (
    [[name.lower() for name in names] for names in pair]
    for pair in ((_INPUT_STARTS, _INPUT_ENDS), (_OUTPUT_STARTS, _OUTPUT_ENDS))
)


def read_dates(observation: Observation, values: Values, written_time: int | None) -> None:
    get = values.get
    is_stopped = observation.is_stopped
    if is_stopped:
        if observation.source is Source.QUEUE and 1 <= (asked_time := amount(get("servertime")) or 0) <= LAST_TIME:
            observation.asked_time = written_time = int(asked_time)
        _drop_future_dates(observation, written_time)
    if (
        observation.completion_time
        and observation.status == JobStatus.REMOVED
        and observation.source is not Source.EPOCH
    ):
        # condor_rm is how a finished job that was left in the queue leaves it.
        observation.status = JobStatus.COMPLETED
    if get("exitbysignal") is True:
        signal = get("exitsignal")
        observation.exit_code, observation.exit_signal = None, signal if type(signal) is int and 0 < signal < 256 else 0
    observation.hold_reason = reason_text(get("holdreason" if observation.hold_code is not None else "lastholdreason"))
    if observation.status == JobStatus.HELD:
        observation.hold_reason = reason_text(get("holdreason"))
    elif observation.status == JobStatus.REMOVED:
        observation.remove_reason = reason_text(get("removereason"))
    if not is_stopped:
        seen_time = amount(get("epochwritedate" if observation.source is Source.EPOCH else "servertime"))
        if seen_time is None or not 1 <= seen_time <= LAST_TIME:
            raise UnreadableAdError("the ad of a running job has no ServerTime or EpochWriteDate")
        observation.seen_time = int(seen_time)
        observation.host, observation.remote_pool = host_name(get("remotehost")), _pool_name(get("remotepool"))
        if observation.source is Source.EPOCH:
            observation.reason = reason_text(get("vacatereason") or get("holdreason"))
        return
    observation.seen_time = observation.status_time or observation.completion_time or observation.submit_time
    observation.host = host_name(get("lastremotehost") or get("remotehost"))
    observation.remote_pool = _pool_name(get("lastremotepool"))
    if observation.status in (JobStatus.HELD, JobStatus.REMOVED) and observation.status_ended_the_run:
        observation.reason = (
            observation.hold_reason if observation.status == JobStatus.HELD else observation.remove_reason
        )
    else:
        was_held = observation.last_status == JobStatus.HELD
        observation.reason = reason_text(
            get("vacatereason") or (was_held and (get("lastholdreason") or get("holdreason")))
        )
    wall_seconds = observation.last_wall_seconds or observation.total_wall_seconds
    if (
        observation.start_time is None
        and wall_seconds
        and (end := observation.completion_time or observation.seen_time)
    ):
        observation.start_time = max(1, end - round(wall_seconds))
        observation.last_wall_seconds = wall_seconds


def _pool_name(value: object) -> str:
    return value[:_MAX_POOL_CHARACTERS].lower() if type(value) is str else ""


def _drop_future_dates(ad: Observation, written_time: int | None) -> None:
    """Drop dates in the future. An owner can submit a job with any of them set."""
    doubt, latest_time = None, (ad.status_time or LAST_TIME) + _STATUS_SLACK_SECONDS
    if written_time and ad.universe != Universe.GRID:  # A grid job's dates are by another clock.
        latest_time = min(latest_time, written_time + _WRITING_SLACK_SECONDS)
        if (ad.status_time or 0) > latest_time:
            doubt = f"it claims its status from {iso_time(ad.status_time or 0)}, in the future"
            ad.status_time = written_time
        if max(ad.queued_time, (ad.submit_time or 0) - SECONDS_PER_DAY) > latest_time:
            doubt = "it claims a submission in the future"
            ad.submit_time = (
                min(ad.submit_time or 0, ad.queued_time, ad.start_time or written_time, written_time) or None
            )
            ad.global_id = f"{ad.global_id.rpartition('#')[0]}#{ad.submit_time or 0}"
    # A job that ran again keeps an earlier run's CompletionDate, so this alone is no doubt.
    if not (ad.start_time or 0) <= (ad.completion_time or latest_time) <= latest_time:
        ad.completion_time = None
    if ad.status == JobStatus.REMOVED and (ad.completion_time or 0) < (ad.submit_time or 0):
        ad.completion_time = None
    seconds = ad.last_wall_seconds or (ad.is_first_run and ad.total_wall_seconds) or 0
    if (ad.start_time or 0) > latest_time:
        doubt = f"it claims a start at {iso_time(ad.start_time or 0)}, after its end"
        ad.start_time = ad.last_wall_seconds = ad.total_wall_seconds = None
    elif ad.start_time and ad.start_time + seconds > latest_time:
        doubt = f"it claims a run of {duration(seconds)}, which would last beyond its end"
        ad.last_wall_seconds = ad.total_wall_seconds = None
    ad.doubt = ad.doubt or doubt


class Identities:
    def __init__(self, answering_schedd: str | None, listed_schedds: Container[str]) -> None:
        self._answering, self._listed = answering_schedd, listed_schedds
        self._last_schedd: str | None = None
        """In a file, a record without a schedd's name is taken to be of the same schedd as the one before it."""

    def read(self, values: Values) -> None:
        get = values.get
        cluster, proc, submit_time = get("clusterid"), get("procid"), get("qdate")
        submit_time = int(submit_time) if 1 <= (amount(submit_time) or 0) <= LAST_TIME else None  # type: ignore[arg-type]
        claim, doubt = _GLOBAL_ID.fullmatch(str(get("globaljobid"))), None
        if claim is None:
            name, queued_time, doubt = self._answering or self._last_schedd, 0, "its GlobalJobId is not valid"
            if name is None or type(cluster) is not int or type(proc) is not int:
                raise UnreadableAdError("the ad has no valid GlobalJobId")
        else:
            # GLOBAL_JOB_ID_WITH_TIME may be off. Without a time, a reused id would pass for the same job.
            name, queued_time, claimed_ids = claim[1], int(claim[4] or 0), (int(claim[2]), int(claim[3]))
            if type(cluster) is not int or type(proc) is not int:
                cluster, proc = claimed_ids  # An export of chosen attributes may have no other.
            if (cluster, proc) != claimed_ids:
                name, queued_time = self._answering or name, 0
                doubt = f"it claims the GlobalJobId {claim[0]}, which is another job's"
            elif self._answering not in (None, name) and name in self._listed:
                doubt = f"its GlobalJobId names another schedd, {name}"
            else:
                self._last_schedd = name
        queued_time = queued_time if 0 < queued_time <= LAST_TIME else submit_time or 0
        values[".schedd"], values[".cluster"], values[".proc"] = self._answering or name, cluster, proc
        values[".global_id"], values[".submit_time"] = (
            f"{name}#{cluster}.{proc}#{queued_time}",
            submit_time or queued_time or None,
        )
        if doubt:
            values[".doubt"] = doubt


def read_transfers(ad: Observation, values: Values) -> None:
    if not (start_time := ad.start_time) or values.keys().isdisjoint(_TRANSFER_KEYS):
        return
    get = values.get
    ad.input_start_time, ad.input_end_time = _times(values, _INPUT_KEYS, start_time)
    if not ad.awaits_execution:
        ad.output_start_time, ad.output_end_time = _times(values, _OUTPUT_KEYS, ad.execute_time or start_time)
    ad.total_input_bytes, ad.last_input_bytes = _sizes(get("transferinputstats"), get("bytesrecvd"))
    ad.total_output_bytes, ad.last_output_bytes = _sizes(get("transferoutputstats"), get("bytessent"))


def _times(values: Values, keys: list[list[str]], earliest_time: int) -> tuple[int | None, int | None]:
    """Read a transfer's times. HTCondor never clears them, so one before `earliest_time` is an earlier run's."""
    starts = [time for time in map(values.get, keys[0]) if time and earliest_time <= (amount(time) or 0) <= LAST_TIME]
    if not starts:
        return None, None
    ends = [time for time in map(values.get, keys[1]) if min(starts) <= (amount(time) or 0) <= LAST_TIME]
    return int(min(starts)), int(max(ends)) if ends else None  # type: ignore[type-var,arg-type]


def _sizes(statistics: object, counter: object) -> tuple[float | None, float | None]:
    """Return the bytes of all runs, and of the last. On HTCondor 23 the counter lacks what plug-ins moved."""
    total_bytes = size_bytes(counter)
    if not isinstance(statistics, dict) or not statistics:
        return total_bytes, None
    by_name = {name.lower(): size_bytes(value) for name, value in statistics.items()}
    totals, lasts = (
        [size for name, size in by_name.items() if name.endswith(ending) and size is not None]
        for ending in ("sizebytestotal", "sizebyteslastrun")
    )
    if totals or lasts:
        total_bytes = max(total_bytes or 0, sum(totals or lasts))
    return total_bytes, sum(lasts) if lasts else None
