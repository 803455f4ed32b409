"""`python export.py ...` is `pwgan export ...`."""

from pwgan.cli import run_script

if __name__ == "__main__":
    run_script("export")
