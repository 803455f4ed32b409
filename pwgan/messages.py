"""What the commands say on standard error."""

import re
import sys
from collections.abc import Sequence

from tqdm import tqdm


def notice(text: str) -> None:
    """One message, above any progress bar. Control characters in a file's name cannot reach the terminal."""
    tqdm.write("".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text), sys.stderr)


def is_user_error(error: BaseException) -> bool:
    """Whether the input or the machine is at fault, and not our code. torch and httpx have errors of their own."""
    out_of_memory = isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", str(error))
    no_network = type(error).__module__.startswith("httpx")
    return isinstance(error, ValueError | OSError | MemoryError) or bool(out_of_memory) or no_network


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    if type(error).__module__.startswith("httpx"):
        return f"the Hub could not be reached: {error}"
    return str(error) or type(error).__name__


def report_skipped(skipped: Sequence[str]) -> None:
    if skipped:
        notice("\n  ".join([f"Skipped {len(skipped)}:", *skipped]))
