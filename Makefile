.PHONY: help image demo dev setup test bench chaos upgrade-test lint manifests

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

image: ## Build the image without Docker; IMAGE=name pushes it, and ARCH="amd64 arm64" builds both
	@scripts/image/build.sh

demo: ## Show Moorline at work on a throw-away control plane; as root, with real packets too
	@echo "[1/3] Getting etcd, kube-apiserver and kubectl"
	@scripts/setup/core.sh
	@[ "$$(id -u)" -ne 0 ] || scripts/setup/network.sh
	@echo "[2/3] Building Moorline, which takes about five minutes on two cores the first time"
	@cargo build --locked --bins --example demo
	@echo "[3/3] Starting the demo"
	@cargo run --locked --quiet --example demo -- $(DEMO_FLAGS)

dev: ## Run the demo's cluster until Ctrl-C, and print its KUBECONFIG
	@$(MAKE) --no-print-directory demo DEMO_FLAGS=--keep-running

setup: ## Get the programs that the tests need
	@set -e; for script in scripts/setup/*.sh; do $$script; done

# A test spends about half of its time waiting for servers and timers, so two of them share each core.
test: setup ## Get those programs, and run every test
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-$$((2 * $$(getconf _NPROCESSORS_ONLN)))} cargo test --locked --no-fail-fast

bench: ## Measure the release binary beside its peers; ONLY="hub scale" picks workloads
	@scripts/bench.sh $(ONLY)

chaos: ## Run the seeded fault tests at length; needs root
	@scripts/chaos.sh

upgrade-test: ## Upgrade from each release with traffic flowing; needs root
	@scripts/upgrade-test.sh

lint: ## Check formatting and lints
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --lib -- --cfg fuzzing -D warnings
	shellcheck --external-sources .ci/run $$(find scripts -name '*.sh')

manifests: ## Regenerate crds/ and the derived files in config/
	cargo run --locked --quiet -- manifests
