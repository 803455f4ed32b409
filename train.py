"""`accelerate launch train.py ...` is `pwgan train ...`."""

from pwgan.cli import run_script

if __name__ == "__main__":
    run_script("train")
