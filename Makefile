PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-k8s test-cluster test-clients test-installs lint wheel lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tokenmill demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# Needs etcd, kube-apiserver, kube-scheduler, kubectl and openssl on the PATH, and CRDS naming
# a folder with KubeRay's and the Prometheus operator's definitions.
test-k8s: install
	$(BIN)/pytest --confcutdir tests/k8s tests/k8s

# Ray clusters, one after another. These need Prometheus and kubectl, and take minutes.
test-cluster: install
	$(BIN)/pytest tests/cluster

# These need Chromium on the PATH, and take too long to install for every run of the suite.
test-clients: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,clients]'
	$(BIN)/pytest tests/clients

# The five first jobs, from a wheel and from the last commit, each in a new environment.
test-installs: install
	$(BIN)/pytest tests/installs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: install
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# Pins what is installed. Build tags such as +cpu are dropped, so any build of a version will do.
# Triton is left out, because each GPU build of torch asks for its own.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//; /^triton=/d' > constraints.txt
