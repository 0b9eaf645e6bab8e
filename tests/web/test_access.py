"""Who sees what, behind the example nginx."""

import html
import re
import ssl
from base64 import b64encode
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from condormeter.web.session import QUESTIONS
from dev.made_up_pool import OWNERS
from dev.servers import Server, Web, ask, make_certificate
from tests.helpers import ROOT, need, pick, report

HEADER = "X-Remote-User"
LEADERS = 'group_leaders = { Physics = ["curie"] }\nproject_leaders = { align = ["Jürgen"] }'
SEES = {
    "physics1": lambda job: job["owner"] == "physics1",
    "curie": lambda job: job["group"] in ("physics", "physics.theory"),
    "Jürgen": lambda job: job["project"] == "align",
}


class Nginx(Server):
    def __init__(self, directory, web):
        super().__init__(directory)
        self.url, self.web = f"https://127.0.0.1:{self.port}", web
        make_certificate(directory / "condormeter.crt", directory / "condormeter.key")
        self.context = ssl.create_default_context(cafile=directory / "condormeter.crt")
        (directory / "condormeter.htpasswd").write_text(
            "".join(f"{name}:{{PLAIN}}secret\n" for name in ("physics1", "boss", "curie", "Jürgen"))
        )
        example = (ROOT / "deploy/nginx/condormeter.conf").read_text().replace("/etc/nginx", str(directory))
        example = example.replace("listen 443", f"listen 127.0.0.1:{self.port}").replace(":9811", f":{web.port}")
        own = "".join(
            f"{kind}_temp_path {directory}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = f"daemon off; master_process off; pid {directory}/pid; events {{}}"
        config += f"http {{ access_log off; {own}\n{example}}}"
        (directory / "nginx.conf").write_text(config)
        self.command = ["nginx", "-e", "stderr", "-c", str(directory / "nginx.conf")]

    def ask(self, user, path, headers=None):
        login = {"Authorization": f"Basic {b64encode(f'{user}:secret'.encode()).decode()}"}
        return ask(f"{self.url}/{path}", login | (headers or {}), context=self.context)


@pytest.fixture(scope="module")
def proxy(demo_config, tmp_path_factory):
    need("nginx")
    config = tmp_path_factory.mktemp("access") / "condormeter.toml"
    config.write_text(
        demo_config.read_text().replace("[web]", f'[web]\nuser_header = "{HEADER}"\nadmins = ["boss"]\n{LEADERS}')
    )
    with Web(config.parent, "--config", config) as web, Nginx(tmp_path_factory.mktemp("nginx"), web) as nginx:
        yield nginx


@pytest.fixture(scope="module", params=list(SEES))
def reader(request, demo_config):
    """A login, the jobs that it may see and the others, and a pattern for whatever names one of the others."""
    jobs = report("jobs", "--config", demo_config, "--unfinished")
    own, others = ([job for job in jobs if SEES[request.param](job) == side] for side in (True, False))
    clusters = "|".join({job_id.split(".")[0] for job_id in pick(others, "job_id")})
    names = "|".join({*pick(others, "batch"), *OWNERS} - {*pick(own, "owner"), *pick(own, "batch")})
    pattern = re.compile(rf"\b(?:{names})\b|(?:id=|job_id\": ?\"|Job )(?:{clusters})\.\d")
    return SimpleNamespace(name=request.param, own=own, others=others, pattern=pattern)


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_no_route_shows_a_reader_anothers_job(proxy, reader, step):
    pattern, theirs = reader.pattern, next((job for job in reader.others if job["dag"]), reader.others[0])
    narrowings = [
        "",
        "group=physics&subgroups",
        "group=genomics",
        "host=node07",
        "host=node11",
        "batch=train-final",
        "project=train",
        "group=physics&group_depth=1&by=owner",
        f"name={theirs['dagman_id']}",
    ]
    narrowings += [f"by={dimension}" for dimension in ("owner", "batch", "group", "host", "project")]
    narrowings += [f"where={name}={theirs[name]}" for name in ("owner", "batch")]
    narrowings += [
        f"section={section}" for section in ("waits", "slots", "summary", "holds", "charges", "queue", "silences")
    ]
    paths = [
        f"{route}{narrowing}"
        for name in sorted(QUESTIONS.keys() - {"job"})
        for route in (f"{name}?", f"api/v1/reports/{name}?")
        for narrowing in narrowings
    ]
    paths = [path for place, path in enumerate(paths) if path.endswith("?") or not (place + len(reader.name)) % step]
    paths += ["", "group?group=genomics", "batch?batch=train-final", "host?host=node07", "host?host=node11"]
    paths += ["owner?owner=vision2", "owner?owner=vision", "project?project=train", f"job?id={theirs['job_id']}1"]
    paths += ["api/v1/reports/usage?format=html", "api/v1/reports/efficiency?format=csv&by=batch", "search?q=visoin2"]
    paths += [f"search?{query}" for query in ("q=train", "q=ics", "q=.dag", "kind=dag", "kind=owner", "kind=batch")]
    for path in paths:
        answer = proxy.ask(reader.name, path, {HEADER: "boss"})
        assert answer.status in (200, 400, 403, 404), path
        assert [name for name in pattern.findall(answer.text) if name not in path] == [], path
    assert all(pattern.search(proxy.ask("boss", path).text) for path in ("", "search?q=train", "api/v1/reports/jobs"))


def test_a_leader_has_all_of_the_group_or_project_and_its_statement(proxy, reader):
    ended = [job for job in reader.own if job["status"] in ("completed", "removed")]
    assert proxy.ask(reader.name, "api/v1/reports/jobs").json() == ended
    assert proxy.ask(reader.name, f"search?q={ended[-1]['batch']}").status == 200
    assert reader.name in proxy.ask(reader.name, f"job?id={ended[-1]['job_id']}").text
    payer = {"physics1": "owner=physics1", "curie": "group=physics&subgroups", "Jürgen": "project=align"}[reader.name]
    path = f"api/v1/reports/usage?{payer}&since=2020-01&until=yesterday&format=html"
    assert proxy.ask(reader.name, path).text == proxy.ask("boss", path).text
    partly = proxy.ask(reader.name, "usage?group=genomics&since=2020-01&until=yesterday").text
    assert re.search("Statement for physics1 in genomics|Usage .only the jobs that you may see", partly)


def test_anothers_job_looks_like_none(proxy, reader):
    job_id = reader.others[0]["job_id"]
    for name in (job_id, job_id.split(".")[0]):
        for path in (f"job?id={name}", f"api/v1/jobs/{name}", f"search?q={name}"):
            assert [proxy.ask(user, path).status for user in (reader.name, "boss")] == [404, 200]


def test_an_owner_is_refused_anothers_name_and_the_replay(proxy):
    for path in ("owner?owner=vision2", "api/v1/reports/runs?owner=vision2", "capacity?owner=vision2", "whatif"):
        assert [proxy.ask(user, path).status for user in ("physics1", "boss")] == [403, 200]


def test_an_owner_has_their_jobs_and_the_pools_totals_and_no_dead_link(proxy, demo_config):
    own = report("jobs", "--config", demo_config, "--owner", "physics1")
    assert proxy.ask("physics1", "api/v1/reports/jobs").json() == own
    assert proxy.ask("physics1", "api/v1/reports/now").json() == proxy.ask("boss", "api/v1/reports/now").json()
    waiting, kinds = [""], set()
    while waiting:
        answer = proxy.ask("physics1", path := waiting.pop())
        assert answer.status == 200, path
        for address in map(html.unescape, re.findall(r'<a href="\./([^"]+)"', answer.text)):
            if (kind := (urlsplit(address).path.rstrip("0123456789."), "sort=" in address)) not in kinds:
                kinds.add(kind)
                waiting.append(address)
    assert {("job", False), ("batch", False), ("host", False)} <= kinds


def test_without_a_login_nothing_is_shown(proxy):
    assert proxy.ask("nobody", "").status == 401
    assert proxy.web.ask("").status == 403


def test_the_header_counts_only_from_the_proxy(demo_config, tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_USER_HEADER", HEADER)
    monkeypatch.setenv("CONDORMETER_WEB_PROXIES", "127.0.0.2")
    with Web(tmp_path, "--config", demo_config) as server:
        assert server.ask("", {HEADER: "physics1", "X-Forwarded-For": "127.0.0.2"}).status == 403
