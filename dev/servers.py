"""Throw-away servers on loopback, and the helpers that they share."""

import getpass
import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
import weakref
from base64 import b64encode
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def reserve_port(server):
    """Keep a port for a server that is restarted. Else any other socket may get it while the server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # The server may bind it too, as this never listens.
    holder.bind(("127.0.0.1", 0))
    weakref.finalize(server, holder.close)
    return holder.getsockname()[1]


def wait_until(condition, what, timeout_seconds=120, pause_seconds=0.3):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_seconds} s for {what}")
        time.sleep(pause_seconds)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def make_certificate(certificate, key):
    """For 127.0.0.1. It is its own CA."""
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict

    def json(self):
        return json.loads(self.text)


def ask(url, headers=None, method="GET", context=None):
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(url, None, headers or {}, method=method), context=context
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Answer(response.status, response.read().decode(), response.headers)


class Server:
    command: list

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = reserve_port(self)
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        with (self.directory / "server.log").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        wait_until(lambda: is_listening(self.port), self.command[0], pause_seconds=0.1)
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


class Influx(Server):
    credentials = None

    def __init__(self, directory, http_settings=""):
        super().__init__(directory)
        self.config = self.directory / "influxdb.conf"
        self.config.write_text(f"""
            reporting-enabled = false
            bind-address = "127.0.0.1:{reserve_port(self)}"
            [meta]
            dir = "{self.directory}/meta"
            [data]
            dir = "{self.directory}/data"
            wal-dir = "{self.directory}/wal"
            query-log-enabled = false
            [monitor]
            store-enabled = false
            [http]
            bind-address = "127.0.0.1:{self.port}"
            log-enabled = false
            {http_settings}
        """)
        self.command = ["influxd", "-config", str(self.config)]

    def compact(self, database):
        """Merge each shard's files now, as InfluxDB does by itself four hours after the last write."""

        def is_merged():
            """A file's name begins with its generation, of which one is left."""
            shards = self.directory.glob(f"data/{database}/*/[0-9]*")
            return all(len({file.name[:9] for file in shard.glob("*.tsm*")}) <= 1 for shard in shards)

        usual = self.config.read_text()
        self.stop()
        self.config.write_text(usual.replace("[data]", '[data]\ncompact-full-write-cold-duration = "2s"'))
        self.start()
        wait_until(is_merged, "InfluxDB's compaction", 600)
        self.stop()
        self.config.write_text(usual)
        self.start()

    def query(self, database, statement):
        """Rows as dicts, with the tags of each series merged in and times in nanoseconds."""
        form = urllib.parse.urlencode({"db": database, "q": statement, "epoch": "ns"}).encode()
        headers = (
            {"Authorization": f"Basic {b64encode(self.credentials.encode()).decode()}"} if self.credentials else {}
        )
        with urllib.request.urlopen(urllib.request.Request(f"{self.url}/query", form, headers)) as response:
            result = json.load(response)["results"][0]
        if "error" in result:
            raise ValueError(f"{result['error']}: {statement}")
        return [
            series.get("tags", {}) | dict(zip(series["columns"], row, strict=True))
            for series in result.get("series", [])
            for row in series.get("values", [])
        ]

    def write(self, database, lines):
        urllib.request.urlopen(f"{self.url}/write?db={database}", lines.encode()).close()

    def create(self, database):
        self.query("", f'CREATE DATABASE "{database}"')
        return database


class Web(Server):
    """`condormeter serve`."""

    def __init__(self, directory, *arguments):
        super().__init__(directory)
        self.command = [sys.executable, "-m", "condormeter", "serve", "--port", str(self.port), *map(str, arguments)]

    def stop(self):
        self.process.terminate()
        self.process.wait(20)

    def ask(self, path, headers=None, method="GET"):
        return ask(f"{self.url}/{path}", headers, method)


class VictoriaMetrics(Server):
    def __init__(self, directory):
        super().__init__(directory)
        self.command = [
            "victoria-metrics",
            f"-httpListenAddr=127.0.0.1:{self.port}",
            f"-storageDataPath={self.directory}/data",
            "-retentionPeriod=100y",
        ]


class MariaDb(Server):
    """Anybody may connect, without a password."""

    def __init__(self, directory):
        super().__init__(directory)
        options = ["--no-defaults", f"--datadir={self.directory}/data", f"--user={getpass.getuser()}"]
        subprocess.run(["mariadb-install-db", *options], check=True, capture_output=True)
        place = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.directory}/socket"]
        self.command = ["mariadbd", *options, *place, "--skip-grant-tables"]

    def query(self, statements, *database):
        """Rows as lists of texts."""
        command = ["mariadb", "--no-defaults", f"--socket={self.directory}/socket", "--batch", "-N", *database]
        text = subprocess.check_output(command, input=statements, text=True)
        return [line.split("\t") for line in text.splitlines()]


class Prometheus(Server):
    """With the shipped scrape job and rules, sped up."""

    def __init__(self, directory, target_port, token):
        super().__init__(directory)
        shipped = Path(__file__).parents[1] / "deploy/prometheus"
        config = (shipped / "prometheus.yml").read_text().replace("localhost:9810", f"127.0.0.1:{target_port}")
        (self.directory / "prometheus.yml").write_text(
            "global: {evaluation_interval: 1s}\n" + config.replace("60s", "1s")
        )
        (self.directory / "rules.yml").write_text((shipped / "rules.yml").read_text())
        (self.directory / "condormeter-token").write_text(token)
        options = {"config.file": self.directory / "prometheus.yml", "storage.tsdb.path": self.directory / "data"}
        options["web.listen-address"] = f"127.0.0.1:{self.port}"
        self.command = ["prometheus", *(f"--{name}={value}" for name, value in options.items())]

    def api(self, route, **parameters):
        answer = ask(f"{self.url}/api/v1/{route}?{urllib.parse.urlencode(parameters)}")
        return answer.json()["data"] if answer.status == HTTPStatus.OK else None

    def query(self, expression, **parameters):
        """Rows as dicts of labels, each with its `value`."""
        data = self.api("query", query=expression, **parameters)
        return [row["metric"] | {"value": float(row["value"][1])} for row in data["result"]] if data else []
