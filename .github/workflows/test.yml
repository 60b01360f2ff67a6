# The test suite on the systems that .ci/run can only emulate or type-check.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: macos-latest, isas: "neon,neon-dotprod" }
          - { system: ubuntu-24.04-arm, isas: "neon,neon-dotprod" }
          - { system: windows-latest, isas: avx2 }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    env:
      CARGO_INCREMENTAL: 0
      WASTENOT_EXPECT_ISAS: ${{ matrix.isas }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.94 --profile minimal --no-self-update
      - run: cargo +1.94 test --locked --workspace --no-fail-fast
