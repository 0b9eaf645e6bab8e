"""A collector and schedds inside this process, with a clock that the caller moves.

They answer the bindings' own calls, and evaluate constraints with HTCondor's ClassAd library. They are for quick tests
and long simulations; tests/pool holds the same code against real daemons.
"""

import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import classad2
import htcondor2

from condormeter.ledger.opening import open_ledger
from condormeter.service.daemon import Daemon
from condormeter.settings.loading import load_settings
from condormeter.sources.pool.workers import QueryError
from dev.made_up import T0, Expression


def as_classad(values):
    return classad2.ClassAd(
        {name: classad2.ExprTree(value) if isinstance(value, Expression) else value for name, value in values.items()}
    )


def _projected(values, projection):
    """A schedd spells each name as the projection does."""
    by_name = {name.lower(): value for name, value in values.items()}
    return {name: by_name[name.lower()] for name in projection if name.lower() in by_name} if projection else values


class Schedd:
    def __init__(self, pool, name):
        self.pool, self.name = pool, name
        self.queue, self.cluster_ads = {}, []
        self.history_ads, self.epoch_ads = [], []
        """The oldest first. None stands for a history that is switched off."""
        self.ad = {}
        self.scan_limit, self.is_listed, self.error = 10_000, True, None

    def put(self, *ads):
        for ad in ads:
            self.queue[ad["ClusterId"], ad["ProcId"]] = {name: ad[name] for name in ad if name != "ServerTime"}

    def retire(self, *ads):
        for ad in ads:
            self.queue.pop((ad["ClusterId"], ad["ProcId"]), None)
            self.history_ads.append(ad)

    def _matching(self, ads, constraint):
        if self.error:
            raise self.error
        test = classad2.ExprTree(str(constraint or "true").replace("time()", str(self.pool.time)))
        return [ad for ad in ads if test.eval(as_classad(ad)) is True]

    def query(self, constraint, projection=(), limit=None, opts=None):
        limit = None if limit == -1 or opts == htcondor2.QueryOpt.GroupBy else limit
        clusters = self.cluster_ads if opts == htcondor2.QueryOpt.IncludeClusterAd else []
        found = self._matching([*self.queue.values(), *clusters], constraint)[:limit]
        ads = [_projected(ad, projection) for ad in found]
        if opts == htcondor2.QueryOpt.SummaryOnly:
            return [{"Jobs": len(ads), "ServerTime": self.pool.time}]
        if opts == htcondor2.QueryOpt.GroupBy:
            # A real schedd tests the constraint on the groups too.
            groups = defaultdict(list)
            for whole, ad in zip(found, ads, strict=True):
                if self._matching([ad], constraint):
                    groups[tuple(ad.items())].append(f"{whole['ClusterId']}.{whole['ProcId']}")
            return [
                as_classad(
                    dict(items) | {"JobCount": len(ids), "JobIds": " ... ".join(dict.fromkeys((ids[0], ids[-1])))}
                )
                for items, ids in groups.items()
            ]
        return [as_classad(ad | {"ServerTime": self.pool.time}) for ad in ads]

    def _scan(self, ads, constraint, projection, match=-1, since=None):
        if ads is None:
            raise htcondor2.HTCondorException("HISTORY undefined")
        newest = ads[::-1][: self.scan_limit]
        stop = next((place for place, ad in enumerate(newest) if since and self._matching([ad], since)), None)
        found = self._matching(newest[:stop], constraint)
        return [as_classad(_projected(ad, projection)) for ad in (found if match < 0 else found[:match])]

    def history(self, *arguments):
        return self._scan(self.history_ads, *arguments)

    def jobEpochHistory(self, *arguments):  # noqa: N802 - the bindings' name
        return self._scan(self.epoch_ads, *arguments)


class _Workers:
    """Calls the function here, as no stand-in can hang."""

    def __init__(self, settings, *_, **__):
        self.settings = settings

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def warm_up(self):
        pass

    def call(self, function, *arguments):
        try:
            yield from function(*arguments)
        except htcondor2.HTCondorException as error:
            raise QueryError(str(error)) from None


class StandInPool:
    address = "stand-in"

    def __init__(self, *names):
        self.time = T0
        self.schedds = {name: Schedd(self, name) for name in names or ["ap"]}
        self.slot_ads, self.accounting_ads = [], []
        self.negotiator_ads, self.collector_ads = [{"Name": "cm"}], []

    def __enter__(self):
        replacements = {
            "htcondor2.Collector": lambda _: self,
            "htcondor2.Schedd": lambda ad: self.schedds[ad["Name"]],
            "htcondor2.RemoteParam": lambda ad: {"HISTORY_HELPER_MAX_HISTORY": self.schedds[ad["Name"]].scan_limit},
            "condormeter.sources.pool.workers.Workers": _Workers,
            "condormeter.collect.direct.Workers": _Workers,
            "time.time": lambda: self.time,
            "time.time_ns": lambda: self.time * 10**9,
        }
        self._patches = ExitStack()
        for target, replacement in replacements.items():
            self._patches.enter_context(mock.patch(target, replacement))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def query(self, kind, constraint=None, projection=()):
        listings = [
            {"Name": name, "MyAddress": "<127.0.0.1:1>", "CondorVersion": "$CondorVersion: 25.0.1 $"}
            | {"JobsUnmaterialized": len(schedd.cluster_ads)}
            | schedd.ad
            for name, schedd in self.schedds.items()
            if schedd.is_listed
        ]
        kinds = htcondor2.AdType
        ads = {kinds.Schedd: listings, kinds.Startd: self.slot_ads, kinds.Accounting: self.accounting_ads}
        ads |= {kinds.Negotiator: self.negotiator_ads, kinds.Collector: self.collector_ads}
        return [as_classad(_projected(ad, projection)) for ad in ads.get(kind, [])]

    @contextmanager
    def daemon(self, state_dir, **flags):
        """The daemon without its schedule. Call its `poll_all`, or `run_once`."""
        settings, stop = load_settings(state_dir=state_dir, pools=[self.address], **flags), threading.Event()
        with open_ledger(state_dir) as ledger:
            daemon = Daemon(settings, ledger, _Workers(settings.condor), stop)
            try:
                yield daemon
            finally:
                daemon.finish_sending()
                stop.set()
