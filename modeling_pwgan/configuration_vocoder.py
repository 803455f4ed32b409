"""What every vocoder's config holds: the mel definition, its statistics and a format version."""

import difflib
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

from transformers import PretrainedConfig

FORMAT_VERSION = 1
MEL_FIELDS = (
    "sampling_rate", "n_fft", "hop_length", "win_length", "num_mel_bins", "fmin", "fmax", "mel_scale", "mel_norm",
    "power", "magnitude_eps", "log_base", "mel_floor", "center", "mean", "scale",
)  # fmt: skip
# Far above any published vocoder, and low enough that a mistyped number cannot exhaust memory.
MAX_CHANNELS, MAX_LAYERS, MAX_TAPS, MAX_REACH = 4096, 256, 512, 1 << 20
MAX_WEIGHTS, MAX_CRITICS = 300_000_000, 16


def check_range(name: str, value: Any, most: int, least: int = 1) -> None:
    for item in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(item, int) or not least <= item <= most:
            raise ValueError(f"{name} must be a whole number from {least} to {most}, not {item!r}")


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_odd(name: str, value: int | Sequence[int]) -> None:
    check_range(name, value, MAX_TAPS)
    if any(taps % 2 == 0 for taps in ([value] if isinstance(value, int) else value)):
        raise ValueError(f"{name} must be odd, not {value}")


def check_size(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise ValueError(
            f"these settings make about {weights / 1e6:.0f} million weights; the limit is "
            f"{MAX_WEIGHTS // 10**6} million"
        )


def check_critic(name: str, options: dict[str, Any], *extra: str) -> None:
    """The options of one of a discriminator's networks."""
    for key, value in options.items():
        check_choice(
            f"a key of {name}",
            key,
            "kernel_sizes",
            "channels",
            "max_downsample_channels",
            "downsample_scales",
            "negative_slope",
            *extra,
        )
        if key not in ("negative_slope", "bias"):
            check_range(f"{name}.{key}", value, 2048 if "channels" in key else 64)
    check_range(f"the number of {name}.downsample_scales", len(options.get("downsample_scales", ())), 8, least=0)


class VocoderConfig(PretrainedConfig):
    """The mel fields are those of `PWGanFeatureExtractor` and default to the Opencpop recipe."""

    _auto_class = "AutoConfig"  # saving copies this code, for `trust_remote_code=True`

    def __init__(
        self,
        sampling_rate: int = 24000,
        n_fft: int = 512,
        hop_length: int = 128,
        win_length: int | None = None,
        num_mel_bins: int = 80,
        fmin: float = 30.0,
        fmax: float | None = None,
        mel_scale: str = "slaney",
        mel_norm: str | None = "slaney",
        power: int = 1,
        magnitude_eps: float = 0.0,
        log_base: float | str = 10.0,
        mel_floor: float = 1e-10,
        center: bool = True,
        mean: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"the model has format version {format_version}, newer than {FORMAT_VERSION}: upgrade pwgan"
            )
        if kwargs and "model_type" not in kwargs:  # a saved config may hold its owner's notes
            self._check_known(kwargs)
        super().__init__(**kwargs)
        self.format_version = format_version
        self.sampling_rate, self.n_fft, self.hop_length = sampling_rate, n_fft, hop_length
        self.win_length, self.num_mel_bins = win_length or n_fft, num_mel_bins
        self.fmin, self.fmax = float(fmin), float(fmax or sampling_rate / 2)
        self.mel_scale, self.mel_norm, self.power, self.center = mel_scale, mel_norm, power, center
        self.magnitude_eps, self.mel_floor = magnitude_eps, mel_floor
        self.log_base = math.e if log_base == "e" else float(log_base)
        self.mean = None if mean is None else [float(value) for value in mean]
        self.scale = None if scale is None else [float(value) for value in scale]
        self.check()

    def _check_known(self, names: Iterable[str]) -> None:
        """transformers keeps any keyword, so `sample_rate` or another family's setting would seem to work."""
        base = PretrainedConfig()
        for name in (name for name in names if not (hasattr(base, name) or hasattr(base, f"_{name}"))):
            hints = difflib.get_close_matches(name, [*MEL_FIELDS, *vars(self)], 1)
            hint = "".join(f"; did you mean {near!r}?" for near in hints)
            raise ValueError(f"{type(self).__name__} has no setting {name!r}{hint}")

    @classmethod
    def from_feature_extractor(cls, extractor: Any, **options: Any) -> Self:
        """A config with a copy of the extractor's mel definition and statistics."""
        return cls(**{name: getattr(extractor, name) for name in MEL_FIELDS}, **options)

    @property
    def context_frames(self) -> int:
        """Real neighbours that a training crop brings on each side."""
        return 0

    def to_diff_dict(self) -> dict[str, Any]:
        """Save the mel fields even at their defaults, so that the file can be read without this class."""
        return super().to_diff_dict() | {name: getattr(self, name) for name in (*MEL_FIELDS, "format_version")}

    def check(self) -> None:
        """Raise a ValueError if the settings contradict each other or pass a limit."""
        check_range("sampling_rate", self.sampling_rate, 384_000, 1000)
        check_range("n_fft", self.n_fft, 16384, 16)
        check_range("num_mel_bins", self.num_mel_bins, 1024)
        check_range("win_length", self.win_length, self.n_fft)
        check_range("hop_length", self.hop_length, self.win_length)
        check_choice("mel_scale", self.mel_scale, "slaney", "htk")
        check_choice("mel_norm", self.mel_norm, "slaney", None)
        check_choice("power", self.power, 1, 2)
        if not 0 <= self.fmin < self.fmax <= self.sampling_rate / 2:
            raise ValueError(f"fmin {self.fmin:g} and fmax {self.fmax:g} do not fit a rate of {self.sampling_rate} Hz")
        if (self.mean is None) != (self.scale is None):
            raise ValueError("give both mean and scale, or neither")
        for name, values, least in (("mean", self.mean, -math.inf), ("scale", self.scale, 0)):
            if values is not None and len(values) != self.num_mel_bins:
                raise ValueError(f"{name} has {len(values)} values, but num_mel_bins is {self.num_mel_bins}")
            if not all(least < value < math.inf for value in values or ()):
                raise ValueError(f"{name} holds a value that is not finite, or a scale that is not positive")

    def check_upsampling(self, scales: Sequence[int], bands: int = 1) -> None:
        check_range("upsample_scales", scales, self.n_fft)
        check_range("the number of upsample_scales", len(scales), 16)
        if (total := math.prod(scales) * bands) != self.hop_length:
            in_bands = f" in {bands} bands" if bands > 1 else ""
            raise ValueError(
                f"upsample_scales {list(scales)}{in_bands} make {total}, but hop_length is {self.hop_length}"
            )
