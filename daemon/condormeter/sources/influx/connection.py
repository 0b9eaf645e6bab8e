"""Talk to InfluxDB 1.x, 2.x or 3.x, and tell from each version's answers whether to try again later."""

import re
from base64 import b64encode
from typing import Any

import msgspec
import urllib3
from influxdb_client import InfluxDBClient
from influxdb_client.rest import ApiException
from msgspec import Struct

from condormeter.errors import CondormeterError
from condormeter.settings.sections import InfluxSettings

_MAX_RETRY_AFTER_SECONDS = 600
_SERIES_LIMIT = re.compile(r"max[- ](values[- ]per[- ]tag|series[- ]per[- ]database)")


class InfluxUnavailableError(CondormeterError):
    """Nothing is wrong with the data: keep it and try again."""

    def __init__(self, message: str, retry_after_seconds: float = 0, *, is_misconfigured: bool = False) -> None:
        super().__init__(message)
        self.retry_after_seconds, self.is_misconfigured = retry_after_seconds, is_misconfigured


class InfluxQueryError(CondormeterError):
    """The server did not answer this query in full. It may answer a smaller one, or this one later."""


class InfluxUnreadableError(CondormeterError):
    """The token may not read, or the server knows no InfluxQL."""


class RejectedError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class _Result(Struct):
    series: list[dict[str, Any]] = []
    error: str | None = None
    partial: bool = False


class _Answer(Struct):
    results: list[_Result] = []
    error: str | None = None


class Connection:
    def __init__(self, settings: InfluxSettings) -> None:
        self.settings = settings
        self.version = settings.version
        self.server_version: str | None = None
        if settings.ca_file and not settings.ca_file.is_file():
            raise CondormeterError(f"influx.ca_file: there is no file {settings.ca_file}")
        ca_file = str(settings.ca_file) if settings.ca_file else None
        self._client = InfluxDBClient(settings.url, timeout=int(settings.timeout_seconds * 1000), ssl_ca_cert=ca_file)

    def query(self, bucket: str, statement: str) -> list[dict[str, Any]]:
        """Return the series that an InfluxQL query gives, with times in nanoseconds."""
        self._detect_version()
        try:
            response = self._request("/query", "GET", [*database_parameters(bucket), ("q", statement), ("epoch", "ns")])
            answer = msgspec.json.decode(response.data, type=_Answer)
        except InfluxUnavailableError as error:
            # The fix in the message is one for writing.
            cause = str(error).rpartition(". ")[0] if error.is_misconfigured else str(error)
            raise (InfluxUnreadableError if error.is_misconfigured else InfluxQueryError)(cause) from None
        except RejectedError as rejection:
            if "unsupported path" in rejection.reason:
                raise InfluxUnreadableError("the server knows no InfluxQL") from None
            raise InfluxQueryError(f"InfluxDB answered {rejection.status}: {rejection.reason}") from None
        except msgspec.DecodeError:
            raise InfluxUnreadableError("the server's answer is not InfluxQL's") from None
        if not answer.results:
            raise InfluxUnreadableError(answer.error or "the server's answer is not InfluxQL's")
        (result, *_) = answer.results
        # InfluxDB reports most errors of a query inside an answer with status 200.
        if result.error:
            is_forbidden = re.search("authoriz|insufficient permissions|requires READ", result.error)
            raise (InfluxUnreadableError if is_forbidden else InfluxQueryError)(
                f"InfluxDB answered: {result.error[:400]}"
            )
        # VictoriaMetrics answers every query with a list of databases.
        if any(series.get("name") == "databases" for series in result.series):
            raise InfluxUnreadableError("the server knows no InfluxQL")
        if result.partial or any(series.get("partial") for series in result.series):
            raise InfluxQueryError("InfluxDB cut its answer short; see its max-row-limit")
        return result.series

    def _detect_version(self) -> None:
        if self.version is None:
            self.server_version = self._request("/ping", "GET", []).headers.get("X-Influxdb-Version")
            # Cloud services and other servers that name no version speak the 2.x protocol.
            major = re.match(r"v?([123])\.", self.server_version or "")
            self.version = int(major[1]) if major else 2

    def _request(self, path: str, method: str, parameters: list[tuple[str, str]], gzipped: bytes | None = None) -> Any:
        headers = {"Content-Type": "text/plain; charset=utf-8", "Content-Encoding": "gzip"} if gzipped else {}
        token = self.settings.read_token()
        if token:
            basic = self.version == 1 or (self.version is None and ":" in token)
            headers["Authorization"] = f"Basic {b64encode(token.encode()).decode()}" if basic else f"Token {token}"
        try:
            response = self._client.api_client.call_api(
                path,
                method,
                query_params=parameters,
                header_params=headers,
                body=gzipped,
                _preload_content=False,
                _return_http_data_only=True,
                urlopen_kw={"redirect": False, "retries": False},
            )
            response.data  # noqa: B018 - reading it frees the connection
        except ApiException as error:
            raise self._classify(error, token) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            fix = "Set influx.ca_file to your site's CA" if "CERTIFICATE" in str(error) else "Check influx.url"
            raise InfluxUnavailableError(f"InfluxDB at {self.settings.url} does not answer: {error}. {fix}") from None
        if gzipped and response.status != 204 and b"<html" in response.data.lower():
            raise InfluxUnavailableError(f"{self.settings.url} is a web page. Check influx.url", is_misconfigured=True)
        return response

    def _classify(self, error: ApiException, token: str | None) -> Exception:
        body = error.body.decode(errors="replace") if isinstance(error.body, bytes) else str(error.body or error.reason)
        body = body.replace(token, "***").strip() if token else body.strip()
        # InfluxDB 1.x puts the number of dropped points at the very end.
        status, reason = error.status, body if len(body) <= 400 else f"{body[:300]} ... {body[-100:]}"
        answer = f"InfluxDB answered {status}: {reason}"
        # An owner can fill a tag with made-up groups. Only the points with new values then fail, and the rest go on.
        if _SERIES_LIMIT.search(body) and "max-values-per-tag" not in body:
            fix = "Raise that limit in InfluxDB's configuration, or use fewer site tags"
        elif status in (400, 413, 422):
            return RejectedError(status, reason)
        elif status in (401, 403):
            fix = "Put a token that may write to the bucket into influx.token_file (on 1.x: user:password)"
        elif status == 404 or "retention policy not found" in body:
            fix = "Create the bucket (on 1.x: CREATE DATABASE), or correct influx.bucket, influx.org or influx.url"
        elif 300 <= status < 500 and status not in (408, 429):
            fix = "Set influx.url to InfluxDB's own address"
        else:
            if "CERTIFICATE" in body:
                answer += ". Set influx.ca_file to your site's CA"
            retry_after = str(error.retry_after or "")
            return InfluxUnavailableError(
                answer, min(int(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0
            )
        return InfluxUnavailableError(f"{answer}. {fix}", is_misconfigured=True)


def database_parameters(bucket: str) -> list[tuple[str, str]]:
    database, _, policy = bucket.partition("/")
    return [("db", database), ("rp", policy)] if policy else [("db", database)]
