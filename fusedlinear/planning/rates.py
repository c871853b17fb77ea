"""How fast each GPU is, by its datasheet, and which GPUs we only guess at."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from fusedlinear.planning.problem import Device


class Rates(NamedTuple):
    """What one multiprocessor does in one clock."""

    tensor: int  # 16-bit multiply-adds into float32
    float32: int
    float64: int
    memory_bytes: float  # its share of the memory bus
    clocks_per_microsecond: int
    in_doubt: bool = False


class Card(NamedTuple):
    capabilities: tuple[int, ...]
    names: str  # a pattern for a word of the device's name
    rates: Rates


GEFORCE = Rates(tensor=256, float32=128, float64=2, memory_bytes=3.5, clocks_per_microsecond=2300)

# A capability fixes the instructions but not their speed: an H20 is sm_90, with a seventh of an H100's
# tensor-core rate. The first card of each capability is its usual one.
CARDS = (
    Card((80,), "A100|A800|A30", Rates(1024, 64, 64, 10, 1400)),
    Card((90,), "H100|H800|H200|GH200", Rates(1750, 128, 128, 13, 1750)),
    Card((90,), "H20", Rates(480, 128, 2, 26, 1980)),
    Card((100,), "B200|GB200", Rates(3500, 128, 64, 27, 1850)),
    Card((103,), "B300|GB300", Rates(3500, 128, 2, 27, 1850)),
    Card((86, 89, 120), r"GeForce|RTX\d0[5-9]0", GEFORCE),
)
# With no GPU behind it, a device is named for what runs the kernels or for what they are compiled for.
STAND_INS = r"interpreter|sm_\d+"


@functools.cache
def rates(device: Device) -> Rates:
    """An unknown card is taken to be the usual one of its capability, with the slowest tensor cores."""
    alike = [card for card in CARDS if device.capability in card.capabilities]
    for card in alike:
        if re.search(rf"\b({card.names}|{STAND_INS})\b", device.name, re.IGNORECASE):
            return card.rates
    usual = alike[0].rates if alike else GEFORCE
    return usual._replace(tensor=GEFORCE.tensor, float64=GEFORCE.float64, in_doubt=True)
