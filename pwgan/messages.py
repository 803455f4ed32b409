"""What the commands say on standard error."""

import sys
from collections.abc import Sequence

from tqdm import tqdm


def notice(text: str) -> None:
    """One message, above any progress bar. Control characters in a file's name cannot reach the terminal."""
    tqdm.write("".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text), sys.stderr)


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def report_skipped(skipped: Sequence[str]) -> None:
    if skipped:
        notice("\n  ".join([f"Skipped {len(skipped)}:", *skipped]))
