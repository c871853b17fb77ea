"""From a problem and the facts of a device to a frozen plan. No Triton, no tensors."""
