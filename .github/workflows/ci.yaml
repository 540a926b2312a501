name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup override set 1.95
      # The image's files come from Debian.
      - run: sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      # As root, for the tests with network namespaces and kubelets.
      - run: sudo --preserve-env=HOME env "PATH=$PATH" .ci/run
