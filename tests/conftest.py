import itertools
import os

import pytest
from hypothesis import settings

from dev.daemon import environment
from dev.servers import Influx
from tests.helpers import need

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.update(environment())
_database_numbers = itertools.count()


@pytest.fixture(scope="session")
def influx(tmp_path_factory):
    need("influxd")
    with Influx(tmp_path_factory.mktemp("influx")) as server:
        yield server


@pytest.fixture
def database(influx):
    name = influx.create(f"test{next(_database_numbers)}")
    yield name
    influx.query("", f"DROP DATABASE {name}")
