name: Newest JAX, and Colab's versions

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-jax:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make .venv/.installed
      - run: .venv/bin/python -m pip install --upgrade jax jaxlib numpy scipy optax flax equinox
      - run: make book test QUICK=0

  colab:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      CHROMIUM: /usr/bin/google-chrome
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test-colab
