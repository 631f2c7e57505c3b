name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  readme:
    name: The README's commands on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v7
      - run: python3 -m venv .venv && .venv/bin/pip install . && .venv/bin/python examples/square.py
      - run: .venv/bin/pip install nox uv && .venv/bin/nox

  sessions:
    name: List the sessions
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v7
      - run: pipx install nox
      - id: list
        shell: bash # With pipefail.
        run: nox --list --json -t static rows docs checks | jq -r '"names=\([.[].session])"' >> "$GITHUB_OUTPUT"

  session:
    name: ${{ matrix.name }}
    needs: sessions
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.sessions.outputs.names) }}
    steps:
      - uses: actions/checkout@v7
      # With rattler, nox takes each Python from conda-forge, whose 3.7 runs on any image.
      - run: pipx install "nox[uv,rattler]"
      - run: nox -s "${{ matrix.name }}"
