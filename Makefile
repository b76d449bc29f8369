# The first interpreter that is new enough; choose another with `make PYTHON=/path/to/python`.
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP_INSTALL) --editable
# The generator is as old as the oldest grpcio that we support, so it needs an environment of its own.
GENERATOR := .venv/generator
GENERATOR_TOOLS := grpcio-tools==1.66.2
LOWEST := .venv/lowest
STUBS_OUT ?= .
LIBRARY_PROTOS := ratelimit/_engine/reservation_id.proto
SERVER_PROTOS := $(addprefix server/ratelimit_server/,_envoy/rls.proto _envoy/config/xds/discovery.proto)

REDIS_TESTS := tests/core tests/stores
CORE_TESTS := $(REDIS_TESTS) tests/cli tests/sdk/test_sdk.py tests/server/services tests/server/listeners/test_http.py

ROUTE_TESTS := $(addprefix tests/adapters/test_route,s_fastapi.py s_django.py s_signed_in.py _counts.py)
FRAMEWORKS := .venv/frameworks
# That FastAPI needs a pydantic of its time, and its test client an httpx.
FRAMEWORKS_oldest := fastapi==0.100.0 starlette==0.27.0 pydantic==1.10.22 httpx==0.27.2 sniffio \
	django==4.2 djangorestframework==3.14.0 pytz
FRAMEWORKS_middle := fastapi==0.115.12 starlette==0.46.2 django==5.1.15 djangorestframework==3.15.2

has = $(shell command -v $(1))
# The other languages whose toolchains are installed. The tests name the rest, and under CI fail for them.
CLIENTS := $(if $(call has,go),go) $(if $(call has,npm),typescript) $(if $(call has,mvn),java)
in_clients = for client in $(CLIENTS); do $(MAKE) --no-print-directory -C clients/$$client $(1) || exit; done

.PHONY: run demo test test-frameworks test-lowest test-valkey lint generate python-stubs check-stubs release-api bench soak redis-server postgres

run: .venv/.runtime
	$(BIN)/ratelimit serve --config examples/limits.yaml --snapshot off $(ARGS)

demo: .venv/.runtime
	@exec $(BIN)/python examples/demo.py $(ARGS)

# Many tests start the command. Under PYTHONDONTWRITEBYTECODE, each would compile it again.
test: .venv/.dev redis-server postgres
	@$(BIN)/python -m compileall -q ratelimit server clients/python
	@$(call in_clients,build)
	@$(call in_clients,test)
	$(BIN)/pytest -n 2 --dist loadgroup -ra $(ARGS)

# The core tests again, with each dependency at the oldest version that pyproject.toml allows.
test-lowest: $(LOWEST)/.installed redis-server postgres
	$(LOWEST)/bin/pytest -n 2 --dist loadgroup -ra $(CORE_TESTS) $(ARGS)

# The route tests again, with older frameworks in front of the newest.
test-frameworks: $(FRAMEWORKS)/oldest/.installed $(FRAMEWORKS)/middle/.installed redis-server
	for age in oldest middle; do \
		PYTHONPATH=$(CURDIR)/$(FRAMEWORKS)/$$age $(BIN)/pytest -q -ra $(ROUTE_TESTS) $(ARGS) || exit; done

$(FRAMEWORKS)/%/.installed: Makefile .venv/.dev
	rm -rf $(@D)
	$(BIN)/python $(PIP_INSTALL) --no-deps --no-compile --target $(@D) $(FRAMEWORKS_$*)
	@touch $@

test-valkey: .venv/.dev postgres
	valkey=$$(sh scripts/ensure-valkey.sh) && \
	RATELIMIT_TEST_REDIS_SERVER=$$valkey $(BIN)/pytest -n 2 --dist loadgroup -ra $(REDIS_TESTS) $(ARGS)

lint: .venv/.dev check-stubs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/buf breaking --against proto/released.binpb
	@$(call in_clients,lint)

generate: python-stubs
	@$(call in_clients,generate)

# At a release: from then on, `make lint` refuses a change that would break a client of this API.
release-api: .venv/.dev
	$(BIN)/buf breaking --against proto/released.binpb
	$(BIN)/buf build --exclude-source-info --output proto/released.binpb

python-stubs: .venv/.dev $(GENERATOR)/.installed
	rm -f $(STUBS_OUT)/ratelimit/v1/*_pb2*.py $(STUBS_OUT)/ratelimit/v1/*_pb2*.pyi
	$(GENERATOR)/bin/python -m grpc_tools.protoc --proto_path=proto \
		--plugin=$(BIN)/protoc-gen-mypy --plugin=$(BIN)/protoc-gen-mypy_grpc \
		--python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) \
		--grpc_python_out=$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		proto/ratelimit/v1/*.proto
	$(GENERATOR)/bin/python -m grpc_tools.protoc --proto_path=. --plugin=$(BIN)/protoc-gen-mypy \
		--python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) $(LIBRARY_PROTOS)
	mkdir -p $(STUBS_OUT)/server
	$(GENERATOR)/bin/python -m grpc_tools.protoc --proto_path=server --plugin=$(BIN)/protoc-gen-mypy \
		--python_out=$(STUBS_OUT)/server --mypy_out=quiet:$(STUBS_OUT)/server $(SERVER_PROTOS)

# Compares whole directories, so that a missing or left-over stub is stale too.
check-stubs: .venv/.dev $(GENERATOR)/.installed
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(MAKE) --silent python-stubs STUBS_OUT="$$fresh" && \
	diff -ru -x __init__.py -x __pycache__ ratelimit/v1 "$$fresh/ratelimit/v1" && \
	$(foreach stub,$(foreach end,py pyi,$(patsubst %.proto,%_pb2.$(end),$(LIBRARY_PROTOS) $(SERVER_PROTOS))),diff -u $(stub) "$$fresh/$(stub)" &&) true || \
	{ echo 'The stubs are stale: run `make generate` and commit them.' >&2; exit 1; }

bench: .venv/.dev redis-server
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev redis-server
	$(BIN)/python -m benchmarks.soak $(ARGS)

redis-server:
	@sh scripts/ensure-redis.sh

postgres:
	@sh scripts/ensure-postgres.sh >/dev/null

$(BIN)/pip:
	$(if $(PYTHON),,$(error Python 3.11 or newer is needed: install it, or name it with PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv

# Serving needs none of the development tools, so `make run` does not wait for them.
.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.runtime

$(GENERATOR)/.installed: Makefile | $(BIN)/pip
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/python $(PIP_INSTALL) $(GENERATOR_TOOLS)
	@touch $@

$(LOWEST)/.installed: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv $(LOWEST)
	sed -n '/^dependencies = /,/^]/s/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(LOWEST)/floors.txt
	$(LOWEST)/bin/python $(PIP_INSTALL) --requirement $(LOWEST)/floors.txt --editable '.[test]'
	@touch $@
