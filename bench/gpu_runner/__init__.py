"""What `.ci/gpu` runs. It works on a checkout, and is not installed with the library."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
