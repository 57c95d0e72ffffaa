"""Checks the memory, the disk and the clock, and whether the node may write its folder."""

import ctypes
import os
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

from splitaudit.provision.doctor.checks import Check, failed, ok, warning
from splitaudit_common.config import NodeConfig

# These are the least and an ample memory, for an edge of the compact model: see docs/results.md.
MEMORY_WITH_TORCH, MEMORY_WITHOUT = (768 << 20, 1 << 30), (256 << 20, 256 << 20)
LEAST_DISK, AMPLE_DISK = 64 << 20, 1 << 30
SET_CLOCK = "Synchronise the clock (sudo timedatectl set-ntp true), or set it by hand (sudo date -s)."
_TIME_ERROR = 5


def _size(count: int) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count >> 20} MiB"


def check_memory(meminfo: Path = Path("/proc/meminfo"), with_torch: bool = True) -> Check:
    least, ample = MEMORY_WITH_TORCH if with_torch else MEMORY_WITHOUT
    sizes = {name: int(value) << 10 for name, value, *_ in map(str.split, meminfo.read_text().splitlines())}
    total, available = sizes["MemTotal:"], sizes["MemAvailable:"]
    finding = f"{_size(available)} available of {_size(total)}"
    if total < least:
        return failed(
            "memory",
            f"{finding}; a node needs {_size(least)}",
            "Use a larger device. An edge on ONNX Runtime needs least.",
        )
    if available < ample:
        fix = "Stop other programs, add swap, or give commands a smaller --batch-size."
        return warning("memory", f"{finding}; a node at work takes {_size(least)} or more", fix)
    return ok("memory", finding)


def _nearest(folder: Path) -> Path:
    """Returns the folder or its nearest parent that exists, since a store is made only at the first start."""
    return next(candidate for candidate in (folder, *folder.parents) if os.access(candidate, os.F_OK))


def check_disk(folder: Path) -> Check:
    free = shutil.disk_usage(_nearest(folder)).free
    finding = f"{_size(free)} free for {folder}"
    fix = (
        "Free some space, or move the store to a larger disk: it keeps every state, and the decoded samples."
    )
    if free < LEAST_DISK:
        return failed("disk", finding, fix)
    return warning("disk", finding, fix) if free < AMPLE_DISK else ok("disk", finding)


def _synchronised() -> bool:
    """Asks the kernel, which knows whichever time service runs. A request of zeros only reads."""
    return ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512)) not in (-1, _TIME_ERROR)


def check_clock(moment: datetime) -> Check:
    finding = f"it is {moment:%Y-%m-%d %H:%M} UTC"
    if _synchronised():
        return ok("clock", f"{finding}, synchronised")
    installed = datetime.fromtimestamp(Path(__file__).stat().st_mtime, timezone.utc)
    if moment < installed - timedelta(days=1):
        return failed(
            "clock", f"{finding}, before this program was installed ({installed:%Y-%m-%d})", SET_CLOCK
        )
    return warning("clock", f"{finding}, and no time service has synchronised it", SET_CLOCK)


def check_folder(config: NodeConfig) -> Check:
    folder = config.tls.certificate.parent
    fix = f"Run as the node's user, and give it the whole folder: sudo chown -R splitaudit: {folder}"
    if not os.access(_nearest(config.store), os.W_OK):
        return failed("folder", f"this user cannot write {config.store}", fix)
    if not os.access(folder, os.W_OK):
        return warning("folder", f"this user cannot write {folder}, so renewal would fail", fix)
    # Root may read anything, and so would miss a file that it copied in and that the node cannot read.
    for path in (config.tls.key, config.store):
        if path.exists() and path.stat().st_uid != folder.stat().st_uid:
            return warning("folder", f"{path} and {folder} have different owners", fix)
    data = folder / Path(config.data.source).expanduser() if config.data else None
    if data and data.is_dir() and not os.access(data, os.W_OK):
        fix = f"Let the node's user write it, and do not mount it read-only: sudo chown -R splitaudit: {data}"
        return warning("folder", f"this user cannot write {data}, so no erasure can delete an original", fix)
    return ok("folder", f"{folder} can be written")
