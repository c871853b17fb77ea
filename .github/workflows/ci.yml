name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  cuda:
    # A pull request's code does not reach a self-hosted machine, and with no runner the job would wait.
    if: github.event_name != 'pull_request' && vars.CUDA_RUNNER == 'true'
    runs-on: [self-hosted, cuda]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/gpu all --out out/gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: out/gpu
