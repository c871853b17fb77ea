"""Record the machine and the commit: `python -m gpu_runner.probe FOLDER [--rehearse]`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path

from fusedlinear_bench import provenance
from fusedlinear_bench.devices import open_device
from gpu_runner.archive import MACHINE_FILE


def main(folder: Path, rehearsal: bool) -> None:
    backend = "triton" if rehearsal else "auto"
    device = open_device(None, backend)
    if device.kind != "cuda" and not rehearsal:
        sys.exit("There is no CUDA GPU. Try --rehearse.")
    machine = provenance.describe_machine(device, backend)
    record = asdict(machine) | {"description": str(machine), "commit": provenance.commit()}
    (folder / MACHINE_FILE).write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), rehearsal="--rehearse" in sys.argv[2:])
