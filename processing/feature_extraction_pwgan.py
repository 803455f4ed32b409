"""The feature extractor: the mel definition and the training statistics, with batching and masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import BatchFeature, FeatureExtractionMixin

from .mel import MelDefinition, log_mel

FORMAT_VERSION = 1
MAX_PEAK = 100.0  # a float file may pass full scale, but not by 40 dB


class PWGanFeatureExtractor(FeatureExtractionMixin):
    """Takes the fields of `MelDefinition`, and `mean` and `scale`. Without arguments it is the Opencpop recipe."""

    model_input_names = ("input_features", "attention_mask")
    _auto_class = "AutoFeatureExtractor"  # saving copies this code, for `trust_remote_code=True`
    sampling_rate: int
    hop_length: int

    def __init__(
        self,
        mean: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"the features have format version {format_version}, newer than {FORMAT_VERSION}: upgrade pwgan"
            )
        definition = MelDefinition.of(kwargs)
        known = {*definition.to_dict(), "feature_extractor_type", "processor_class", "auto_map"}
        if unknown := [name for name in kwargs if name not in known and not name.startswith("_")]:
            raise ValueError(f"unknown mel setting {unknown[0]!r}; the settings are {', '.join(definition.to_dict())}")
        super().__init__(**(kwargs | definition.to_dict()))
        self.format_version = format_version
        self.mean = None if mean is None else [float(value) for value in mean]
        self.scale = None if scale is None else [float(value) for value in scale]
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if values is not None and len(values) != definition.num_mel_bins:
                raise ValueError(f"{name} has {len(values)} values, but num_mel_bins is {definition.num_mel_bins}")

    @classmethod
    def from_model_config(cls, config: Any) -> "PWGanFeatureExtractor":
        return cls(config.mean, config.scale, **MelDefinition.of(config).to_dict())

    @property
    def definition(self) -> MelDefinition:
        return MelDefinition.of(self)

    def __call__(
        self, raw_speech: Any, sampling_rate: int | None = None, return_tensors: str | None = None, padding: bool = True
    ) -> BatchFeature:
        """One mono clip, or a batch of them -> raw log-mels [batch, frames, mels] and a mask over the frames."""
        definition = self.definition
        if sampling_rate not in (None, definition.sampling_rate):
            raise ValueError(
                f"the audio is at {sampling_rate} Hz, but the model needs {definition.sampling_rate} Hz: resample it"
            )
        batched = len(raw_speech) > 0 and np.ndim(raw_speech[0]) > 0
        if batched and not isinstance(raw_speech, list | tuple) and len(raw_speech) > 8 >= len(raw_speech[0]):
            raise ValueError(f"audio of shape {list(raw_speech.shape)} looks like [samples, channels]: mix it to mono")
        mels = [log_mel(_checked_clip(clip), definition) for clip in (raw_speech if batched else [raw_speech])]
        if not padding:
            return BatchFeature({"input_features": mels}, return_tensors)
        lengths = np.array([len(mel) for mel in mels])
        mask = np.arange(lengths.max()) < lengths[:, None]
        silence = np.log(definition.mel_floor) / np.log(definition.log_base)
        features = np.full((*mask.shape, definition.num_mel_bins), silence, np.float32)
        for row, mel in zip(features, mels, strict=True):
            row[: len(mel)] = mel
        return BatchFeature({"input_features": features, "attention_mask": mask.astype(np.int64)}, return_tensors)

    def batch_decode(self, waveforms: Any, attention_mask: Any = None) -> list[np.ndarray]:
        """A padded batch of waveforms -> NumPy clips at their own lengths."""
        clips = [np.asarray(wave.detach().cpu() if hasattr(wave, "detach") else wave) for wave in waveforms]
        if clips and clips[0].ndim == 0:
            raise ValueError("batch_decode takes [batch, samples]; one clip needs a batch axis")
        if attention_mask is None:
            return clips
        return [clip[: int(mask.sum()) * self.hop_length] for clip, mask in zip(clips, attention_mask, strict=True)]


def _checked_clip(clip: Any) -> np.ndarray:
    wave = np.asarray(clip)
    if wave.ndim != 1 or len(wave) == 0:
        raise ValueError(f"a clip must be mono and not empty, but one has shape {list(wave.shape)}")
    if wave.dtype.kind != "f":
        raise ValueError(f"samples must be floats between -1 and 1, not {wave.dtype}")
    if not np.isfinite(peak := np.maximum(wave.max(), -wave.min())):
        raise ValueError("a clip holds NaN or infinity")
    if peak > MAX_PEAK:
        raise ValueError(f"samples must be floats between -1 and 1, but reach {peak:g}: divide 16-bit ones by 32768")
    return wave
