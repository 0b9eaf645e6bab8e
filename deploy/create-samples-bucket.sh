#!/bin/sh
# Runs once, as the InfluxDB image sets itself up.
influx bucket create --name condormeter_samples --org "$DOCKER_INFLUXDB_INIT_ORG" --retention 14d
