# The real pool runs in a chroot, so all that touches it needs root.
BIN := .venv/bin
DEBIAN_PACKAGES := chromium curl fonts-dejavu-core git influxdb libfaketime mmdebstrap nginx-light openssl prometheus python3-venv systemd victoria-metrics

.PHONY: test test-shared-pool test-own-pools test-others test-web test-full test-faults test-release lint demo bench generated packages

# The pools' tests mostly wait for jobs, so the others run beside them, and give way where a job needs the CPU.
test: lint
	$(MAKE) --jobs=3 --output-sync --keep-going test-shared-pool test-own-pools test-others test-web

OWN_POOLS := $(patsubst %,tests/pool/test_%.py,locked_pool owners policy routes waiting)

test-shared-pool: .venv/installed
	$(BIN)/pytest --durations=10 tests/pool $(addprefix --ignore=,$(OWN_POOLS))

test-own-pools: .venv/installed
	$(BIN)/pytest --durations=10 $(OWN_POOLS)

test-others: .venv/installed
	nice $(BIN)/pytest --durations=10 --ignore=tests/pool --ignore=tests/web

# It starts when the first of the other three has ended.
test-web: .venv/installed
	nice $(BIN)/pytest --durations=10 tests/web

# Adds the long fault run, the image, the wheel, APEL's database, Grafana's tables, and the lowest versions of the dependencies.
test-full: DEBIAN_PACKAGES += buildah docker-compose mariadb-server python3-dirq python3-future python3-iso8601 python3-mysqldb systemd-container
test-full: test
	@command -v npm >/dev/null || dev/install-packages npm
	$(MAKE) --jobs=2 --output-sync test-faults test-release

test-faults: .venv/installed
	$(BIN)/pytest -m slow -s tests/pool/test_chaos.py tests/pool/test_faults.py tests/pool/test_planning.py

test-release: .venv/installed
	$(BIN)/pytest -m slow tests/pool/test_release.py tests/pool/test_systemd.py tests/pool/test_tables.py tests/outputs/test_apel_server.py tests/web tests/ledger

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=. $(BIN)/lint-imports --no-cache

demo: DEBIAN_PACKAGES := influxdb mmdebstrap python3-venv
demo: .venv/installed
	$(BIN)/python -m dev.demo

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ONLY)

generated: .venv/installed
	$(BIN)/python -m dev.generate

.venv/installed: pyproject.toml | packages
	python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q daemon # As pip does for a wheel, but not for an editable install.
	touch $@

packages:
	@dev/install-packages $(DEBIAN_PACKAGES)
