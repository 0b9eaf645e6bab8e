"""The alert rules, fed with made-up ads and a made-up clock, and with no daemon around them."""

from heapq import heappop, heappush

from condormeter.alerts.evaluator import AlertEvaluator
from condormeter.alerts.notify import Notifier
from condormeter.alerts.scene import Scene
from condormeter.alerts.state import Alerts
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.schedds import Origin
from condormeter.model.alerts import WHOLE_LEDGER
from condormeter.model.running.jobs import follow
from condormeter.model.runs.evidence import Source
from condormeter.model.runs.reconcile import Policy
from condormeter.sources.ads import AdReader
from dev.made_up import DAY
from dev.stand_in import as_classad


class AlertWatch:
    """It starts afresh from the ledger, as a daemon does after a restart."""

    def __init__(self, ledger, settings, schedd="ap"):
        self.ledger, self.schedd, self.running = ledger, schedd, {}
        self.reader, self.recorder = AdReader(settings.ad_options), Recorder(ledger, Policy())
        self.configure(settings)

    def configure(self, settings):
        self._settings, self._profiles = settings, {self.schedd: {}, WHOLE_LEDGER: {}}
        self.evaluator, self.notifier = AlertEvaluator(settings), Notifier(self.ledger, settings)
        self.alerts = Alerts(self.ledger, self.evaluator, self.notifier)

    def record(self, ads):
        def source(ad):
            return Source.EPOCH if "EpochWriteDate" in ad else Source.QUEUE if "ServerTime" in ad else Source.HISTORY

        self.recorder.record([self.reader.read(as_classad(ad), source(ad)) for ad in ads], settle=True)

    def poll(self, time, running_ads):
        """Returns what would go to InfluxDB."""
        before, self.running, readings = self.running, {}, []
        for ad in running_ads:
            key = ad["ClusterId"], ad["ProcId"], ad["JobCurrentStartDate"]
            self.running[key] = follow(before.get(key), self.reader.read(as_classad(ad), Source.QUEUE), 0, 0, Policy())
            self.evaluator.review(self.running[key])
        for schedd in (self.schedd, WHOLE_LEDGER):
            scene = Scene(schedd, time, self.running.values(), self.ledger, self._settings, self._profiles[schedd])
            readings += self.alerts.update(
                Origin("pool", schedd or None), scene, self.evaluator.breaches(scene), time * 10**9
            )
        return readings

    def follow(self, pool, step_seconds=900):
        """Polls a `MadeUpPool` from its first day to its last. Returns the first reading of each alert and rule."""
        starts, going, fired = sorted(pool.attempts, key=lambda attempt: -attempt.start), [], {}
        for time in range(pool.first_time, pool.last_time, step_seconds):
            while starts and starts[-1].start <= time:
                heappush(going, (starts[-1].end, len(starts), starts.pop()))
            self.record([heappop(going)[2].end_ad() for _ in range(sum(end <= time for end, _, _ in going))])
            if time % (DAY // 4) < step_seconds:
                refresh_rollups(self.ledger)
            for reading in self.poll(time, [attempt.queue_ad(time) for _, _, attempt in going]):
                (status,) = reading.values
                for rule in status.rules.split():
                    fired.setdefault((rule, status.host or reading.owner, status.batch), status)
        return fired
