# Each target sets up all that it needs, in .venv and .cache.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python
CARGO_TEST := RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/tests/test_rustc cargo test --release --locked --workspace
DEV_CARGO := RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/tests/dev_rustc CARGO_INCREMENTAL=1 cargo
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
# What `make dev` puts in the wheel's place.
DEV_PATH = $(shell $(BIN)/python -c "import site; print(site.getsitepackages()[0])")/shardmill-dev.pth
DEV_MODULE := python/shardmill/_native.abi3.so
DEV_COMMAND := $(BIN)/shardmill
LIBRARY_SUFFIX := $(if $(filter Darwin,$(shell uname)),dylib,so)

# cargo and maturin must agree on the interpreter, or each rebuilds what the other built.
export PYO3_PYTHON := $(BIN)/python
export PATH := $(BIN):$(PATH)
# Without cached bytecode, each of the tests' many processes would take four times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build wheel dev demo quick test test-full lint bench minio azurite faults soak fuzz gpu-check ptx
.PHONY: test-versions test-oldest test-newest
.PHONY: servers slurm test-servers test-slurm bench-nfs frameworks docs

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	DS_BUILD_OPS=0 $(UV) -r pyproject.toml --extra train --group build --group test
	$(UV) --no-deps --group tokenizer-files
	touch $@

.cache/minio/bin/minio: | .venv/.installed
	python tests/support/install_minio.py .cache/minio

minio: .cache/minio/bin/minio

# Azure's emulator, with conda-forge's Node.js on a machine that has none.
.cache/azurite/node_modules/.bin/azurite-blob: | .venv/.installed
	command -v npm || python tests/support/install_minio.py .cache/node "nodejs 22.*"
	PATH="$(CURDIR)/.cache/node/bin:$$PATH" npm install --prefix .cache/azurite --loglevel error \
	    --no-audit --no-fund --no-update-notifier --ignore-scripts azurite@3.35.0

azurite: .cache/azurite/node_modules/.bin/azurite-blob

# The other real servers of tests/servers. That MinIO is from before it had conditional writes.
.cache/servers/bin/weed: | .venv/.installed
	python tests/support/install_minio.py .cache/servers "seaweedfs 4.18.*" "rclone 1.73.*"

.cache/minio-2024/bin/minio: | .venv/.installed
	python tests/support/install_minio.py .cache/minio-2024 "minio-server 2024.02.*"

.cache/debian/.unpacked:
	tests/servers/install_debian .cache/debian user-mode-linux kmod iproute2 netbase libtirpc-common \
	    nfs-kernel-server nfs-common rpcbind s3fs fuse3
	touch $@

.cache/slurm/.unpacked:
	tests/servers/install_debian .cache/slurm slurmctld slurmd slurm-client slurm-wlm-basic-plugins \
	    munge iproute2
	touch $@

slurm: .cache/slurm/.unpacked

servers: minio azurite slurm .cache/servers/bin/weed .cache/minio-2024/bin/minio .cache/debian/.unpacked

# The frameworks that .venv cannot hold: each has an environment of its own, with .venv's shardmill.
.cache/frameworks/%/.installed: tests/integrations/requirements/%.txt | .venv/.installed
	python tests/support/install_framework.py $* $(@D)
	touch $@

frameworks: $(foreach name,jax megatron torchtitan,.cache/frameworks/$(name)/.installed)

# The oldest Python that we allow with the oldest torch, transformers and numpy, and the newest of each.
.cache/versions/oldest/.installed: VERSIONS := 3.10 --resolution lowest-direct
.cache/versions/newest/.installed: VERSIONS := 3.15 --upgrade
.cache/versions/%/.installed: pyproject.toml | .venv/.installed
	python tests/support/install_minio.py $(@D) "python $(firstword $(VERSIONS)).*"
	uv pip install --quiet --python $(@D)/bin/python $(filter-out 3.%,$(VERSIONS)) -r pyproject.toml --extra train
	uv pip install --quiet --python $(@D)/bin/python pytest pytest-timeout xxhash zstandard
	touch $@

# The faulty mount and proxy. `cargo test` builds them too.
faults: .venv/.installed
	cargo build --release --locked --workspace --bin shardmill-faults

wheel: .venv/.installed
	rm -rf dist
	maturin build --release --locked --out dist

# The tests, the demo and the benchmarks all run the wheel that users get.
build: wheel
	rm -f $(DEV_PATH) $(DEV_MODULE) $(DEV_COMMAND)
	$(UV) --reinstall-package shardmill dist/*.whl

# .venv then imports the package from this checkout, until the next `make build`. A Python edit needs
# nothing more, and a Rust edit needs `make dev` again. Our own crates are not optimized.
dev: .venv/.installed
	$(DEV_CARGO) build --release --locked --workspace --lib --bin shardmill-faults
	$(BIN)/uv pip uninstall --quiet --python $(BIN)/python shardmill
	rm -f $(DEV_MODULE)
	cp $(TARGET_DIR)/release/libshardmill_native.$(LIBRARY_SUFFIX) $(DEV_MODULE)
	echo $(CURDIR)/python > $(DEV_PATH)
	printf '#!%s\nfrom shardmill.__main__ import main\nmain()\n' $(BIN)/python > $(DEV_COMMAND)
	chmod +x $(DEV_COMMAND)

demo: build
	python examples/demo.py $(INPUT)

# Writes docs/api.md from the docstrings and the commands' help. A test fails while it is stale.
docs: build
	python -m tests.support.api_reference

lint: .venv/.installed
	cargo fmt --all --check
	ruff format --check
	ruff check
	mypy
	python tests/lint/module_cycles.py
	cargo clippy --release --locked --workspace --all-targets -- -D warnings

# The Hub is cut off, so that a test which lacks its `download` marker fails here for everyone.
quick: lint dev
	$(DEV_CARGO) test --release --locked --workspace --tests --quiet -- \
	    $(addprefix --skip=,$(shell grep -v '^#' tests/not_quick.txt))
	HF_HUB_OFFLINE=1 HF_HOME=$(CURDIR)/.cache/no-hub pytest --quiet --numprocesses 2 \
	    --dist worksteal -m "not (server or download or slow)"

test: lint build minio azurite
	$(CARGO_TEST)
	pytest --numprocesses 2 --dist worksteal $(SWEEPS)

# The same, with every case of the sweeps in place of a seeded slice, the real servers and all frameworks.
test-full: SWEEPS := --full
test-full: servers frameworks test test-versions

# The tests that need only torch and transformers, on the oldest and the newest versions.
test-versions: test-oldest test-newest
test-oldest test-newest: test-%: build faults .cache/versions/%/.installed
	uv pip install --quiet --python .cache/versions/$*/bin/python --reinstall-package shardmill dist/*.whl
	PATH="$(CURDIR)/.cache/versions/$*/bin:$$PATH" python -m pytest -m "not server" @tests/versions.txt

# `make test-servers ONLY=nfs3 SAVES=20` is a short run on one store.
test-servers: build faults servers
	pytest --full --capture no tests/servers -k "$(ONLY)"

# Prints how soon training goes on after each fault.
test-slurm: build slurm
	pytest --full --capture no tests/slurm

# Prints how soon a save is acknowledged on NFS, and how long one on SIGTERM takes.
bench-nfs: build servers
	PYTHONPATH=tests python -m servers.figures

# `make soak SEEDS=17..18` runs one schedule again.
soak: .venv/.installed
	SOAK_SEEDS=$(or $(SEEDS),0..10000) $(CARGO_TEST) --test storage soak -- --nocapture

# Only our own crates are instrumented, so the dependencies are not built again.
fuzz: .venv/.installed
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/tests/fuzz/rustc cargo build --release --locked --workspace \
	    --bin shardmill-fuzz --features shardmill-fuzz/libfuzzer
	tests/fuzz/run $(TARGET_DIR)/release/shardmill-fuzz $(or $(SECONDS),60) $(TARGET)

bench: build faults minio frameworks
	python -m benches $(ONLY)

# With WHEEL=FILE it needs only a Python that has torch: no network, no Rust and no installation.
gpu-check: $(if $(WHEEL),,build)
ifdef WHEEL
	rm -rf .cache/wheel
	$(PYTHON) -m zipfile -e $(WHEEL) .cache/wheel
	PYTHONPATH=$(CURDIR)/.cache/wheel $(UNDER) $(PYTHON) -m shardmill.gpu_check $(ARGS)
else
	$(UNDER) python -m shardmill.gpu_check $(ARGS)
endif

ptx: .venv/.installed
	python gpu/kernels/compile.py
