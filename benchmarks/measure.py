"""Timing and peak memory, on Linux."""

import ctypes
import gc
import re
import time
from pathlib import Path


def _status_mb(field, file="/proc/self/status"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(file).read_text())[1]) / 1000


def available_mb():
    return _status_mb("MemAvailable", "/proc/meminfo")


def _first_run(work):
    """Seconds, and peak megabytes above what the process held. Work that starts a process returns that one's peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    held, began = _status_mb("VmRSS"), time.perf_counter()
    result = work()
    return {
        "seconds": time.perf_counter() - began,
        "mb": result if isinstance(result, float) else _status_mb("VmHWM") - held,
    }


def race(works, seconds=6, warm=False):
    """Each work's best time. They take turns, so that a busy moment on the machine hits all alike.

    Slow work runs once, or twice if it must be `warm`.
    """
    results = {name: _first_run(work) for name, work in works.items()}
    spent = sum(result["seconds"] for result in results.values())
    for _ in range(int(warm) if spent > 25 else max(2, min(50, int(seconds / spent)))):
        for name, work in works.items():
            began = time.perf_counter()
            work()
            results[name]["seconds"] = min(results[name]["seconds"], time.perf_counter() - began)
    return results


def median_race(works, runs, warm=False):
    """The race with the median ratio, and the first one's memory, since later ones reuse what that took."""
    races = [race(works, warm=warm) for _ in range(runs)]

    def ratio(results):
        ours, peer = (results.get(name, {"seconds": 1})["seconds"] for name in ("ours", "peer"))
        return peer / ours

    median = sorted(races, key=ratio)[(runs - 1) // 2]
    return {name: races[0][name] | {"seconds": median[name]["seconds"]} for name in works}
