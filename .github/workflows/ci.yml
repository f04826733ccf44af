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

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # The last stage installs from this clone, which must not be shallow.
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.11
      - uses: mamba-org/setup-micromamba@v3
      - run: .ci/run
