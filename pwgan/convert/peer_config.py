"""The peers' descriptions of a mel, a generator and a discriminator, as our settings."""

import math
from typing import Any

from ..settings import check_keys

type Values = dict[str, Any]

FAMILY_OF_TYPE = {
    "ParallelWaveGANGenerator": "pwgan",
    "HiFiGANGenerator": "hifigan",
    "MelGANGenerator": "melgan",
    "StyleMelGANGenerator": "style_melgan",
}
DISCRIMINATOR_TYPES = {
    "pwgan": "ParallelWaveGANDiscriminator",
    "hifigan": "HiFiGANMultiScaleMultiPeriodDiscriminator",
    "melgan": "MelGANMultiScaleDiscriminator",
    "style_melgan": "StyleMelGANDiscriminator",
}
MEL_KEYS = {
    "sampling_rate": ("fs", "sampling_rate"),
    "n_fft": ("n_fft", "fft_size"),
    "hop_length": ("n_shift", "hop_size"),
    "num_mel_bins": ("n_mels", "num_mels"),
}
# Keys that may appear in any network's parameters, with the only values that we implement.
FIXED: dict[str, tuple[Any, ...]] = {
    "in_channels": (1,),
    "out_channels": (1,),
    "nonlinear_activation": ("leakyrelu", "LeakyReLU"),
    "noise_upsample_activation": ("leakyrelu", "LeakyReLU"),
    "pad": ("Pad1D", "ReflectionPad1d"),
    "pad_params": ({}, {"mode": "reflect"}),
    "use_causal_conv": (False,),
    "use_istft": (False,),
    "use_spectral_norm": (False,),
    "global_channels": (-1, 0),
    "upsample_net": ("ConvInUpsampleNetwork",),
    "upsample_conditional_features": (True,),
    "upsample_mode": ("nearest",),
    "bias": (True,),
    "downsample_pooling": ("AvgPool1D", "AvgPool1d"),
    "scale_downsample_pooling": ("AvgPool1D", "AvgPool1d"),
    "scale_downsample_pooling_params": ({"kernel_size": 4, "stride": 2, "padding": 2},),
    "downsample_pooling_params": tuple(
        {"kernel_size": 4, "stride": 2, "padding": 1} | edge
        for edge in ({"exclusive": True}, {"count_include_pad": False})
    ),
}
IRRELEVANT = ("use_weight_norm", "init_type", "istft_layer_id", "n_fft", "win_length")
SLOPES = ("nonlinear_activation_params", "noise_upsample_activation_params")
CRITIC = "kernel_sizes channels max_downsample_channels downsample_scales"


def is_paddle(values: Values) -> bool:
    return "fs" in values or "n_shift" in values


def is_peer_config(values: Values) -> bool:
    return is_paddle(values) or "generator_params" in values or "hop_size" in values


def _take(params: Values | None, where: str, same: str, **renamed: str) -> Values:
    """The keys in `same` as they are, and those in `renamed` under our names. Any other must change nothing."""
    names, ours = {name: name for name in same.split()} | renamed, {}
    check_keys(params or {}, [*names, *FIXED, *IRRELEVANT, *SLOPES], f"{where}.")
    for key, value in (params or {}).items():
        if key in names:
            ours[names[key]] = value
        elif key in SLOPES:
            ours["negative_slope"] = (value or {}).get("negative_slope", 0.01)
        elif key in FIXED and value not in FIXED[key]:
            raise ValueError(f"`{where}.{key}: {value}` is not supported; only {FIXED[key][0]} is")
    return ours


def mel_settings(values: Values) -> Values:
    mel = {ours: next((values[key] for key in keys if key in values), None) for ours, keys in MEL_KEYS.items()}
    if missing := [" or ".join(MEL_KEYS[ours]) for ours, value in mel.items() if value is None]:
        raise ValueError(f"it lacks {missing[0]}: is it the vocoder's config?")
    if values.get("window", "hann") != "hann":
        raise ValueError(f"`window: {values['window']}` is not supported; only hann is")
    mel |= {
        "win_length": values.get("win_length", values.get("win_size")),
        "fmin": values.get("fmin") or 0,
        "fmax": values.get("fmax"),
    }
    if "upsample_rates" in values:  # the original HiFi-GAN
        return mel | {"log_base": math.e, "mel_floor": 1e-5, "magnitude_eps": 1e-9, "center": False}
    return mel | {"log_base": values.get("log_base", 10) or math.e}


def family_in(values: Values) -> str:
    """The generator that a config describes. PaddleSpeech records no type, so its keys have to tell."""
    params = values.get("generator_params") or {}
    if (named := values.get("generator_type")) is not None:
        check_keys([named], FAMILY_OF_TYPE, "generator_type: ")
        return FAMILY_OF_TYPE[named]
    if "upsample_rates" in values or any(key.startswith("resblock_") for key in params):
        return "hifigan"
    if "noise_upsample_scales" in params or "gated_function" in params:
        return "style_melgan"
    return "melgan" if "stack_kernel_size" in params or params.get("out_channels", 1) > 1 else "pwgan"


def generator_settings(values: Values, family: str) -> Values:
    params, where, paddle = dict(values.get("generator_params") or {}), "generator_params", is_paddle(values)
    if "upsample_rates" in values:
        names = {
            "upsample_initial_channel": "channels",
            "upsample_rates": "upsample_scales",
        } | {name: name for name in ("upsample_kernel_sizes", "resblock_kernel_sizes")}
        paired = str(values["resblock"]) == "1"
        return {ours: values[key] for key, ours in names.items()} | {
            "use_additional_convs": paired,
            # The original's blocks have a fixed depth, and ignore any further dilations.
            "resblock_dilations": [block[: 3 if paired else 2] for block in values["resblock_dilation_sizes"]],
        }
    mels, bins = (
        params.pop("aux_channels" if family in ("pwgan", "style_melgan") else "in_channels", 80),
        mel_settings(values)["num_mel_bins"],
    )
    if mels != bins:
        raise ValueError(f"the generator takes {mels} channels, but the mel has {bins} bins")
    if family == "pwgan":
        same = """layers stacks kernel_size residual_channels gate_channels skip_channels aux_context_window dropout
            bias use_causal_conv upsample_scales interpolate_mode freq_axis_kernel_size nonlinear_activation
            nonlinear_activation_params"""
        nested = params.pop("upsample_params", None) or {}
        return {"upsample_scales": [4, 4, 4, 4]} | _take(params | nested, where, same)
    if family == "hifigan":
        same = """channels kernel_size upsample_scales upsample_kernel_sizes resblock_kernel_sizes
            resblock_dilations use_additional_convs bias"""
        defaults: Values = {"upsample_scales": [5, 5, 4, 3] if paddle else [8, 8, 2, 2]}
        return defaults | _take(params, where, same, upsample_kernal_sizes="upsample_kernel_sizes")
    if family == "melgan":
        same = "channels kernel_size upsample_scales stacks stack_kernel_size bias use_final_nonlinear_activation"
        defaults = {"channels": 512, "upsample_scales": [8, 8, 2, 2], "stacks": 3, "subbands": 1}
        return defaults | _take(params, where, same, out_channels="subbands") | _pqmf(values)
    same = "channels kernel_size dilation bias noise_upsample_scales upsample_scales gated_function"
    params.setdefault("upsample_mode", "linear" if paddle else "nearest")
    return {"upsample_scales": [2] * 8 + [1]} | _take(params, where, same, in_channels="noise_channels")


def _pqmf(values: Values) -> Values:
    """`parallel_wavegan` used a cutoff of 0.15 up to version 0.4.2."""
    version = [int(part) for part in str(values.get("version", "0")).rstrip("abrc").split(".") if part.isdigit()]
    old = not is_paddle(values) and version <= [0, 4, 2]
    given = _take(
        values.get("pqmf_params"), "pqmf_params", "", taps="pqmf_taps", cutoff_ratio="pqmf_cutoff", beta="pqmf_beta"
    )
    return {"pqmf_cutoff": 0.15 if old else 0.142} | given


def discriminator_settings(values: Values, family: str) -> Values:
    params, where = dict(values.get("discriminator_params") or {}), "discriminator_params"
    if "upsample_rates" in values:
        return {}
    if (kind := values.get("discriminator_type", DISCRIMINATOR_TYPES[family])) != DISCRIMINATOR_TYPES[family]:
        raise ValueError(
            f"`discriminator_type: {kind}` is not supported with this generator; only {DISCRIMINATOR_TYPES[family]} is"
        )
    if family == "pwgan":
        ours = _take(params, where, "layers kernel_size dilation_factor bias", conv_channels="channels")
        return {f"discriminator_{key}": value for key, value in ours.items()}
    if family == "melgan":
        scales, defaults = params.pop("scales", 3), {"max_downsample_channels": 1024, "downsample_scales": [4, 4, 4, 4]}
        return {
            "discriminator_scales": scales,
            "scale_discriminator": defaults | _take(params, where, f"{CRITIC} bias"),
        }
    if family == "style_melgan":
        critic = _take(params.pop("discriminator_params", None), where, f"{CRITIC} bias")
        ours = _take(params, where, "repeats window_sizes", pqmf_params="pqmf")
        if "pqmf" in ours:
            ours["pqmf"] = [[1, 0, 0.0, 0.0] if design[0] == 1 else design for design in ours["pqmf"]]
        return {f"discriminator_{key}": value for key, value in ours.items()} | {"scale_discriminator": critic}
    scale = _take(params.pop("scale_discriminator_params", None), where, f"{CRITIC} max_groups bias")
    period = _take(params.pop("period_discriminator_params", None), where, CRITIC)
    taps, last = period.get("kernel_sizes", (5, 3))
    period["kernel_sizes"] = [taps, last - 1]  # both peers make the scoring kernel one shorter than they are told
    ours = _take(params, where, "scales periods", follow_official_norm="spectral_norm")
    return {f"discriminator_{key}": value for key, value in ours.items()} | {
        "scale_discriminator": scale,
        "period_discriminator": period,
    }
