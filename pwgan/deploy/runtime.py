"""Running an export. This module imports neither torch nor transformers."""

import functools
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from modeling_pwgan.chunks import mel_and_f0
from processing.files import naming
from processing.mel import MelDefinition
from processing.pitch import check_f0

FORMAT_VERSION = 1
METADATA_KEY = "pwgan"
CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
PROVIDERS = {"cpu": [CPU], "cuda": [CUDA, CPU], "tensorrt": [TENSORRT, CUDA, CPU]}
GPU_TILE_SAMPLES = 1 << 19
MAX_WORKERS, PART_SAMPLES, WHOLE_PART_SAMPLES, PART_OVERLAPS = 16, 1 << 18, 1 << 17, 16

type Chunk = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]  # mel, F0 and noise


def choose_providers(device: str | None, available: list[str]) -> list[Any]:
    """CUDA where it is installed. TensorRT spends minutes building engines, so it has to be asked for."""
    kind, _, index = (device or ("cuda" if CUDA in available else "cpu")).partition(":")
    if kind not in PROVIDERS or PROVIDERS[kind][0] not in available or not (index or "0").isdigit():
        present = ", ".join(name for name, providers in PROVIDERS.items() if providers[0] in available)
        raise ValueError(
            f"--device {device} is not available; this ONNX Runtime has {present} (GPUs need onnxruntime-gpu)"
        )
    return [
        name if name == CPU else (name, {"device_id": int(index or 0)}) for name in PROVIDERS[kind] if name in available
    ]


def open_session(path: Path, providers: list[Any], threads: int | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # as traced, which frees tensors early
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.add_session_config_entry("session.x64quantprecision", "1")  # full-range int8 weights never saturate
    contents = path.read_bytes()  # a graph loaded from bytes cannot make the runtime read other files
    try:
        return onnxruntime.InferenceSession(contents, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise ValueError(f"{path}: not a whole ONNX model ({error})") from error


def _description(session: Any) -> dict[str, Any]:
    if (text := session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)) is None:
        raise ValueError("it carries no mel definition, so `pwgan export` did not write it")
    if (version := (about := json.loads(text))["format_version"]) > FORMAT_VERSION:
        raise ValueError(f"the export has format version {version}, newer than {FORMAT_VERSION}: upgrade pwgan")
    return about


def _extended(chunk: Chunk, frames: int, hop: int) -> Chunk:
    mel, f0, noise = chunk
    return (
        np.pad(mel, ((0, frames), (0, 0)), "edge"),
        None if f0 is None else np.pad(f0, (0, frames)),
        None if noise is None else np.pad(noise, (0, frames * hop)),
    )


class OnnxVocoder:
    """One of an export's .onnx files. Long clips go through the streaming graph beside it, in bounded memory."""

    def __init__(self, path: str | Path, device: str | None = None, threads: int | None = None) -> None:
        self.path, providers = Path(path).absolute(), choose_providers(device, onnxruntime.get_available_providers())
        self._open = functools.partial(open_session, providers=providers, threads=threads)
        self.session, self.threads = self._open(self.path), threads or os.process_cpu_count() or 1
        with naming(self.path):
            self.about = _description(self.session)
        self.definition, self.provider = MelDefinition.of(self.about["mel"]), self.session.get_providers()[0]
        self.statistics = self.about["statistics"] and np.array(self.about["statistics"], np.float32)
        self.tile_frames = (
            self.about["tile_frames"] if self.provider == CPU else GPU_TILE_SAMPLES // self.definition.hop_length
        )

    @property
    def _streaming_file(self) -> str | None:
        return self.path.name if self.about["streaming"] else self.about["streaming_file"]

    def _open_beside(self, name: str | None, **options: Any) -> Any:
        """That graph, if it is there and of the same export. The folder may have been exported into again."""
        if name and (path := self.path.with_name(name)).is_file():
            return session if _description(session := self._open(path, **options))["id"] == self.about["id"] else None
        return None

    @functools.cached_property
    def _streaming(self) -> Any:
        return self.session if self.about["streaming"] else self._open_beside(self._streaming_file)

    @functools.cached_property
    def _streaming_on_one_thread(self) -> Any:
        return self._open_beside(self._streaming_file, threads=1)

    @functools.cached_property
    def _whole_on_one_thread(self) -> Any:
        return self._open_beside(self.path.name, threads=1) or self.session

    @property
    def _prefers_whole_parts(self) -> bool:
        """Whether the whole-clip graph is the faster one even where each part of a clip overlaps the next."""
        overlap, frames = self.about.get("overlap_frames") or 0, self.about.get("whole_frames") or 0
        return (
            bool(overlap) and frames >= PART_OVERLAPS * overlap and self.provider == CPU and not self.about["streaming"]
        )

    def _checked(self, mel: np.ndarray, f0: np.ndarray | None, noise: np.ndarray | None) -> Chunk:
        mel = np.asarray(mel)
        if mel.ndim != 2 or mel.shape[1] != self.definition.num_mel_bins:
            raise ValueError(f"the mel must be [frames, {self.definition.num_mel_bins}], not {list(mel.shape)}")
        if not np.isfinite(mel.sum(dtype=np.float64)):
            raise ValueError("the mel holds NaN or infinity")
        for name, values, size in (("f0", f0, len(mel)), ("noise", noise, len(mel) * self.definition.hop_length)):
            if values is not None and np.shape(values) != (size,):
                raise ValueError(f"{name} needs {size} values, not the shape {list(np.shape(values))}")
        if noise is not None and not np.isfinite(noise).all():
            raise ValueError("the noise holds NaN or infinity")
        if f0 is not None:
            check_f0(f0 := np.asarray(f0), self.definition.sampling_rate)
        return mel, f0, noise

    def _feed(self, chunk: Chunk, source: np.random.Generator) -> dict[str, np.ndarray]:
        mel, f0, noise = chunk
        if noise is None and self.about["uses_noise"]:
            noise = source.standard_normal(len(mel) * self.definition.hop_length, np.float32)
        given = {"input_features": mel, "f0": f0, "noise": noise}
        return {name: np.asarray(values, np.float32)[None] for name, values in given.items() if values is not None}

    def _tiles(self, mel: np.ndarray, f0: np.ndarray | None, noise: np.ndarray | None) -> Iterator[Chunk]:
        size, hop = self.tile_frames, self.definition.hop_length
        for start in range(0, len(mel), size):
            frames, samples = slice(start, start + size), slice(start * hop, (start + size) * hop)
            yield mel[frames], None if f0 is None else f0[frames], None if noise is None else noise[samples]

    def _pieces(self, session: Any, chunks: Iterable[Chunk], seed: int | None, frames: int = 0) -> Iterator[np.ndarray]:
        """If the clip's `frames` are known, the filler that flushes the layers shares the last chunk's step."""
        source, hop = np.random.default_rng(seed), self.definition.hop_length
        latency, position, clip_frames, last = self.about["latency"], 0, 0, None
        flush = -(-latency // hop)
        slots = [slot for slot in session.get_inputs() if slot.name.startswith("state.")]
        state = {slot.name: np.zeros(slot.shape, np.float64 if "double" in slot.type else np.float32) for slot in slots}

        def step(chunk: Chunk) -> Iterator[np.ndarray]:
            nonlocal position, state
            counters = {"position": np.array(position, np.int64), "clip_frames": np.array(clip_frames, np.int64)}
            wave, *after = session.run(None, self._feed(chunk, source) | counters | state)
            start, state = position * hop - latency, dict(zip(state, after, strict=True))
            position += len(chunk[0])
            if len(piece := wave[0, max(0, -start) : max(0, clip_frames * hop - start)]):
                yield piece

        for last in chunks:
            clip_frames += len(last[0])
            if clip_frames == frames:
                yield from step(_extended(last, flush, hop))
                return
            yield from step(last)
        for filler in self._tiles(last[0][-1:].repeat(flush, 0), None, None) if last else ():
            yield from step(filler)

    def stream(self, chunks: Iterable[Any], seed: int | None = None) -> Iterator[np.ndarray]:
        """Take [frames, mels] chunks or (mel, f0) pairs; yield pieces that join to the whole clip's waveform."""
        if self._streaming_file is None:
            raise ValueError(f"{self.path}: this generator normalises over the whole clip, so it cannot stream")
        if self._streaming is None:
            raise ValueError(f"{self.path}: streaming needs the same export's {self._streaming_file} beside it")
        tiles = (tile for mel, f0 in self._gathered(chunks) for tile in self._tiles(mel, f0, None))
        return self._pieces(self._streaming, tiles, seed)

    def _gathered(self, chunks: Iterable[Any]) -> Iterator[tuple[np.ndarray, ...]]:
        """Join short chunks as the torch model's `stream` does, for the same latency."""
        fewest, held = self.about["latency"] // (4 * self.definition.hop_length), list[tuple[np.ndarray, ...]]()
        for chunk in chunks:
            mel, f0, _ = self._checked(*mel_and_f0(chunk), None)
            held.append((mel.copy(), np.zeros(len(mel)) if f0 is None else f0.copy()))  # callers reuse their buffers
            if sum(len(mel) for mel, _ in held) >= fewest:
                yield tuple(map(np.concatenate, zip(*held, strict=True)))
                held.clear()
        if held:
            yield tuple(map(np.concatenate, zip(*held, strict=True)))

    def _check_memory(self, frames: int) -> None:
        """As `StyleMelGanGenerator` does: one request fails cleanly where many would get the process killed."""
        try:
            np.empty(size := frames * self.about.get("peak_bytes_per_frame", 0), np.uint8)
        except MemoryError:
            raise MemoryError(f"the export needs {size / 1e9:.0f} GB for this clip; split it at its pauses") from None

    def _workers(self, frames: int) -> int:
        """Threads that each get a part of the clip well longer than its overlap; 0 if they should share each step."""
        if not (overlap := self.about.get("overlap_frames")) or self.provider != CPU:
            return 0
        workers = min(self.threads, MAX_WORKERS, frames // (4 * overlap))
        return workers if workers >= max(2, min(self.threads, 4)) else 0

    def _streamed_part(self, chunk: Chunk, samples: int, frames: int) -> np.ndarray:
        """At least that many samples, of a clip that goes on for that many frames."""
        pieces = []
        for piece in self._pieces(self._streaming_on_one_thread, self._tiles(*chunk), None, frames):
            pieces.append(piece)
            if sum(map(len, pieces)) >= samples:  # only the last part needs flushing
                break
        return np.concatenate(pieces)

    def _in_parts(self, clip: Chunk, seed: int | None, workers: int, unstreamed: bool) -> np.ndarray:
        """A graph's many small steps share threads badly, so each thread renders parts of its own."""
        (mel, _, noise), hop, overlap = clip, self.definition.hop_length, self.about["overlap_frames"]
        wave, source = np.empty(len(mel) * hop, np.float32), np.random.default_rng(seed)
        if noise is None and self.about["uses_noise"]:
            noise = source.standard_normal(len(wave), np.float32)
        whole = unstreamed and (self._whole_on_one_thread if workers > 1 else self.session)

        def render(span: tuple[int, int]) -> None:
            (start, end), first = span, max(0, span[0] - overlap)
            own_noise = None if noise is None else noise[first * hop : (end + overlap) * hop]
            chunk, samples = (mel[first : end + overlap], None, own_noise), (end - first) * hop
            if whole:
                part = whole.run(None, self._feed(chunk, source))[0][0]
            else:
                part = self._streamed_part(chunk, samples, len(mel) - first)
            wave[start * hop : end * hop] = part[(start - first) * hop : samples]

        size = max(WHOLE_PART_SAMPLES if whole else PART_SAMPLES, PART_OVERLAPS * overlap * hop)
        parts = workers * -(-len(wave) // (workers * size))
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(render, itertools.pairwise(len(mel) * part // parts for part in range(parts + 1))))
        return wave

    def __call__(
        self, mel: np.ndarray, f0: np.ndarray | None = None, noise: np.ndarray | None = None, seed: int | None = None
    ) -> np.ndarray:
        """Raw log-mel [frames, mels] -> [frames * hop]. A seed gives the noise that it gives in torch."""
        clip = self._checked(mel, f0, noise)
        self._check_memory(len(mel))
        workers = self._workers(len(mel))
        if self._prefers_whole_parts and (workers or len(mel) > self.about["whole_frames"]):
            return self._in_parts(clip, seed, max(1, workers), unstreamed=True)
        if workers and self._streaming_on_one_thread:
            return self._in_parts(clip, seed, workers, unstreamed=False)
        flush = (self.about["latency"] or 0) // self.definition.hop_length
        stated = self.about.get("whole_frames") if self.provider == CPU else None
        is_short = len(mel) <= (stated or self.tile_frames + 4 * flush)
        if not is_short and self._streaming_file and self._streaming is None:
            if self.about.get("overlap_frames"):
                return self._in_parts(clip, seed, 1, unstreamed=True)
            lack = f"{self.path} has no {self._streaming_file} of the same export beside it"
            warnings.warn(f"{lack}, so memory grows with the clip's length", stacklevel=2)
        if len(mel) and not self.about["streaming"] and (is_short or self._streaming is None):
            return self.session.run(None, self._feed(clip, np.random.default_rng(seed)))[0][0]
        wave, done = np.empty(len(mel) * self.definition.hop_length, np.float32), 0
        for piece in self._pieces(self._streaming, self._tiles(*clip), seed, len(mel)) if len(mel) else ():
            wave[done : done + len(piece)] = piece
            done += len(piece)
        return wave
