name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

# A hosted runner is not root, so the tests of Slurm and of several hosts skip here. `.ci/run` runs them all.
jobs:
  make:
    name: make ${{ matrix.targets }} (${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        targets: [lint docs, test, test-slow, test-cuda, test-wheel, demo]
        include:
          - python: "3.14"
            targets: test
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}
