PYTHON ?= python3
BIN := .venv/bin
# The tools are installed with no bytecode, so each test process would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test fuzz soak lint generate openapi bench example check-cuda test-gpu bench-gpu cupy
.PHONY: cluster-setup cluster test-cluster bench-cluster check-install

ifneq ($(shell uname -s),Linux)
ifneq ($(filter-out serve openapi,$(MAKECMDGOALS)),)
$(error gradwire's tests and tools need Linux, and this is $(shell uname -s))
endif
endif

serve: cupy
	@exec $(BIN)/gradwire-server

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# Mutated bodies for every reader, from a new seed. To repeat a run: make fuzz SEED=...
SEED ?= $(shell date +%s)
ROUNDS ?= 20000
fuzz: .venv/dev.stamp
	MUTATION_SEED=$(SEED) MUTATION_ROUNDS=$(ROUNDS) $(BIN)/pytest tests/formats -k mutated

# Users who check every answer while processes are killed. For example: make soak SEED=1 DURATION=60
DURATION ?= 180
soak: .venv/dev.stamp
	$(BIN)/python -m tests.soak --seed $(SEED) --seconds $(DURATION) $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

openapi: .venv/server.stamp
	$(BIN)/gradwire-server openapi > openapi.json

# The client's op methods, the tables in docs/ops.md and openapi.json, from the op records.
generate: .venv/dev.stamp
	$(BIN)/python -m tools.generate

# For example: make bench ARGS="--dtype bfloat16 softmax-rows"
bench: .venv/dev.stamp
	$(BIN)/python -m bench $(ARGS)

# Needs a running server.
example: .venv/dev.stamp
	$(BIN)/python examples/cora.py $(DATA) $(ARGS)

# With no GPU: compiles every kernel, and runs them emulated, and prints what each workload costs.
# ARGS=--all-ops runs much more.
check-cuda: .venv/dev.stamp
	$(BIN)/pytest tests/cuda $(ARGS)
	$(BIN)/python -m tests.cuda.counts

test-gpu: cupy .venv/dev.stamp
	$(BIN)/pytest tests/cuda --gpu $(ARGS)

bench-gpu: cupy .venv/dev.stamp
	$(BIN)/python -m bench.gpu $(ARGS)

cluster-setup: .venv/ray.stamp

# Two Ray nodes on loopback, and a server on them.
cluster: .venv/ray.stamp
	@exec $(BIN)/python -m tests.cluster $(ARGS)

# The API's tests on a cluster, and those of its own. OFFLINE= runs them with no network namespace.
OFFLINE ?= tests/cluster/offline
test-cluster: .venv/ray.stamp
	$(OFFLINE) $(BIN)/pytest --ray -rsfE $(or $(ARGS),tests/api tests/client tests/cluster)

bench-cluster: .venv/ray.stamp
	$(OFFLINE) $(BIN)/python -m bench.cluster

# The extra with the CuPy for this machine's GPU, or nothing. It is known once the server is installed.
GPU_EXTRA = $(shell $(BIN)/python -m app.kernels.cuda.driver)
# The extras for development: with no GPU, and with each kind of driver.
DEV_ := dev,nvrtc
DEV_cuda12 := dev,cuda12,torch-cuda12
DEV_cuda13 := dev,cuda13
# The two builds of CuPy have the same files, so only one may be there.
REMOVE_OTHER_CUPY = $(BIN)/pip uninstall -qqy cupy-cuda$(if $(filter cuda12,$(GPU_EXTRA)),13,12)x

# All that this file and the images install is part of one of these sets. Unlike pip, uv sees only
# the index, so a wheel that lies on this machine cannot hide a conflict.
check-install: .venv/dev.stamp
	@for python in 3.11 3.14; do for extras in $(DEV_) $(DEV_cuda12) $(DEV_cuda13); do \
	  echo "Resolving $$extras,ray and the client for Python $$python"; \
	  printf '%s\n' ".[$$extras,ray]" "./client[torch,jax]" | $(BIN)/uv pip compile - --quiet \
	    --python-version $$python --python-platform x86_64-manylinux_2_28 >/dev/null || exit; \
	done; done

cupy: .venv/server.stamp
	@extra=$(GPU_EXTRA) && if [ -n "$$extra" ] && [ ! -e .venv/$$extra.stamp ]; then \
	  echo "Found a GPU: installing CuPy ($$extra)" && rm -f .venv/cuda*.stamp && \
	  $(REMOVE_OTHER_CUPY) && $(BIN)/pip install --quiet --editable ".[$$extra]" && \
	  touch .venv/$$extra.stamp; fi

$(BIN)/pip:
	@$(PYTHON) -c 'import gradwire_server; gradwire_server.check_system()'
	$(PYTHON) -m venv .venv

.venv/server.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev.stamp: .venv/server.stamp client/pyproject.toml
	@$(REMOVE_OTHER_CUPY)
	$(BIN)/pip install --quiet --no-compile --editable ".[$(DEV_$(GPU_EXTRA))]" --editable client
	@touch $@

.venv/ray.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet --editable ".[$(DEV_$(GPU_EXTRA)),ray]"
	@touch $@
