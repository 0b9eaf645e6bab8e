"""Grafana's data sources and dashboard provider."""

from dev.grafana.layout import MAIN, SAMPLES

FOLDER = "condormeter"


def data_sources():
    def source(uid, database, options):
        return {
            "name": uid,
            "uid": uid,
            "type": "influxdb",
            "access": "proxy",
            # Grafana has no setting for a retention policy, but it keeps the URL's own parameters.
            "url": "${INFLUX_URL}" + options,
            "database": database,
            "jsonData": {
                "version": "InfluxQL",
                "dbName": database,
                "httpMode": "POST",
                "httpHeaderName1": "Authorization",
            },
            "secureJsonData": {"httpHeaderValue1": "Token $INFLUX_TOKEN"},
        }

    return {
        "apiVersion": 1,
        "datasources": [
            source(MAIN, "$INFLUX_BUCKET", "${INFLUX_URL_OPTIONS}"),
            source(SAMPLES, "$INFLUX_SAMPLES_BUCKET", "${INFLUX_SAMPLES_URL_OPTIONS}"),
        ],
    }


def dashboard_provider():
    options = {"path": "/etc/grafana/provisioning/dashboards/condormeter"}
    return {"apiVersion": 1, "providers": [{"name": FOLDER, "type": "file", "folder": FOLDER, "options": options}]}
