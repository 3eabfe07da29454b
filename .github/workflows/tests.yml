name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: Linux on x86-64, runner: ubuntu-24.04 }
          - { system: Linux on Arm, runner: ubuntu-24.04-arm }
          - { system: Windows, runner: windows-2025 }
          - { system: macOS, runner: macos-15 }
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: "1"
      OPENBLAS_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        id: install
        run: python -m pip install -e ".[test]"
      - name: The default tests
        run: python -m pytest -q -n auto
      # One failure should not hide what the other steps would find on a system that is seldom at hand.
      - name: All of ONNX's node tests, and many models in one process
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python -m pytest -q -n auto -m slow tests/platforms tests/onnx_format/test_conformance.py
      - name: Core ML packages in Apple's runtime
        if: ${{ !cancelled() && steps.install.outcome == 'success' && runner.os == 'macOS' }}
        run: python -m pytest -q -n auto -m "" tests/coreml/test_apple_runtime.py
