#!/usr/bin/env bash
# Puts the packages that tests and benchmarks compare with into a virtual environment that has pwgan[test].
set -euo pipefail
"$1/bin/pip" install -qq einops gdown praat-parselmouth setuptools threadpoolctl wheel
"$1/bin/pip" install -qq --no-deps torchaudio vocos
"$1/bin/pip" install -qq --no-deps --no-build-isolation parallel-wavegan
