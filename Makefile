# Every target installs what it needs, into folders that git ignores.
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
GENERATOR := .venv-proto/bin
SCHEMA := advantaged/v1/advantage.proto
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-peers test-examples test-system test-system-full bench lint proto \
	check-proto pins rules

demo: $(BIN)/.installed
	$(BIN)/advantaged demo

test: $(BIN)/.dev-installed
	$(BIN)/pytest -q

test-peers: $(PEERS)/.installed
	$(PEERS)/pytest -q tests/peers

test-examples: $(PEERS)/.installed
	$(PEERS)/pytest -q tests/examples

# Needs root and the programs that .ci/install-tools installs.
test-system: $(BIN)/.dev-installed
	$(BIN)/pytest -q tests/system

test-system-full: $(BIN)/.dev-installed
	$(BIN)/pytest -q -s tests/system --full --timeout 1800

bench: $(PEERS)/.installed
	$(PEERS)/python -m benchmarks $(ARGS)

lint: $(BIN)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: $(GENERATOR)/.installed
	$(GENERATOR)/python -m grpc_tools.protoc -Iproto --python_out=proto --grpc_python_out=proto \
		--plugin=$(GENERATOR)/protoc-gen-mypy --mypy_out=quiet:proto proto/$(SCHEMA)

check-proto: proto
	git diff --exit-code -- 'proto/advantaged/v1/*_pb2*'
	buf lint proto

rules:
	yq -i '.spec = load("deploy/prometheus/alerts.yml")' deploy/kubernetes/prometheus-operator/rules.yaml

COMPILE := $(BIN)/uv pip compile -q --upgrade --python-version 3.11 --no-header --no-annotate
pins: $(BIN)/.dev-installed
	$(COMPILE) --universal pyproject.toml -o requirements/runtime.txt
	$(COMPILE) --universal requirements/dev.in -c requirements/runtime.txt -o requirements/dev.txt

$(BIN)/.installed: pyproject.toml requirements/runtime.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/runtime.txt -e .
	touch $@

$(BIN)/.dev-installed: $(BIN)/.installed requirements/dev.txt
	$(BIN)/pip install -q -r requirements/dev.txt
	touch $@

$(PEERS)/.installed: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install -q $(foreach name,runtime dev peers,-r requirements/$(name).txt) -e .
	$(PEERS)/pip install -q --no-deps -r requirements/verl.txt
	touch $@

$(GENERATOR)/.installed: requirements/proto.txt
	$(PYTHON) -m venv .venv-proto
	$(GENERATOR)/pip install -q -r requirements/proto.txt
	touch $@
