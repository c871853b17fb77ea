"""`python -m fusedlinear_bench`, for a checkout that is not installed."""

from fusedlinear_bench.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
