name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    outputs:
      rows: ${{ steps.rows.outputs.rows }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx install nox && pipx install uv
      - id: rows
        run: echo "rows=$(nox -s rows)" >> "$GITHUB_OUTPUT"
      - run: nox -s lint types package

  tests:
    needs: checks
    # The last image with Python 3.7.
    runs-on: ubuntu-22.04
    name: TensorFlow ${{ matrix.row }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.checks.outputs.rows) }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx install nox && pipx install uv
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: nox -s "tf${{ matrix.row }}"
