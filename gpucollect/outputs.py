"""Where a daemon's results go."""

from dataclasses import dataclass, field
from pathlib import Path

from gpucollect.collector.limits import HANG_AFTER_S as HANG_AFTER_S
from gpucollect.exporters.access import Token
from gpucollect.exporters.address import Address

FLIGHT_BYTES = 64 << 20


@dataclass(frozen=True)
class Outputs:
    http: Address = field(default_factory=Address)
    textfile: Path | None = None
    max_series: int | None = None
    capture: Path | None = None
    capture_max_bytes: int = 8 << 30
    overwrite: bool = False
    comm_kernels: tuple[str, ...] = ()
    hang_after_s: float = HANG_AFTER_S
    flight_bytes: int = FLIGHT_BYTES
    hang_folder: Path | None = None
    token: Token = field(default_factory=Token)
    tls_cert: Path | None = None
    tls_key: Path | None = None
