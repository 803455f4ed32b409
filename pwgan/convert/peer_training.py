"""A PaddleSpeech or `parallel_wavegan` training YAML as our settings."""

from pathlib import Path

from processing.files import naming

from ..messages import notice
from ..settings import FromScratch, check_keys, typed
from . import peer_config
from .peer_config import Values

ROLES = ("generator", "discriminator")
RENAMED = {
    "batch_size": "batch_size",
    "num_workers": "num_workers",
    "seed": "seed",
    "train_max_steps": "max_steps",
    "save_interval_steps": "save_every",
    "eval_interval_steps": "eval_every",
    "log_interval_steps": "log_every",
    "num_snapshots": "keep_checkpoints",
}
DELAY = "discriminator_train_start_steps"
READ = [
    DELAY,
    "win_length",
    "window",
    "fmin",
    "fmax",
    "log_base",
    "batch_max_steps",
    "version",
    "pqmf_params",
    "generator_train_start_steps",
    "lambda_aux",
    "lambda_adv",
    "lambda_feat_match",
    "use_stft_loss",
    "use_subband_stft_loss",
    "use_mel_loss",
    "use_feat_match_loss",
    "stft_loss_params",
    "subband_stft_loss_params",
    "mel_loss_params",
    "feat_match_loss_params",
    "trim_silence",
    "global_gain_scale",
]
PER_ROLE = [
    "type",
    "params",
    "optimizer_type",
    "optimizer_params",
    "scheduler_type",
    "scheduler_params",
    "grad_norm",
    "adv_loss_params",
]
MEANINGLESS = [
    "num_save_intermediate_results",
    "allow_cache",
    "pin_memory",
    "remove_short_samples",
    "format",
    "config",
    "outdir",
    "resume",
    "pretrain",
    "rank",
    "world_size",
    "distributed",
    "verbose",
    "trim_frame_size",
    "trim_hop_size",
    "trim_threshold_in_db",
    "train_dumpdir",
    "train_feats_scp",
    "train_segments",
    "train_wav_scp",
    "dev_dumpdir",
    "dev_feats_scp",
    "dev_segments",
    "dev_wav_scp",
]
PRESETS = {"pwgan": "opencpop", "hifigan": "hifigan_v1", "melgan": "mb_melgan", "style_melgan": "style_melgan"}


def _group(values: Values, key: str, known: str) -> Values:
    check_keys(group := values.get(key) or {}, known.split(), f"{key}.")
    return group


def _optimizer(values: Values, role: str) -> Values:
    given = _group(values, f"{role}_optimizer_params", "lr eps epsilon betas beta1 beta2 weight_decay amsgrad")
    schedule = _group(values, f"{role}_scheduler_params", "learning_rate step_size milestones gamma")
    exponential = values.get(f"{role}_scheduler_type") == "ExponentialLR"
    return {
        "kind": values.get(f"{role}_optimizer_type", "adam" if peer_config.is_paddle(values) else "radam").lower(),
        "learning_rate": schedule.get("learning_rate", given.get("lr", 1e-3)),
        "betas": given.get("betas", [given.get("beta1", 0.9), given.get("beta2", 0.999)]),
        "eps": given.get("eps", given.get("epsilon", 1e-8)),
        "weight_decay": given.get("weight_decay") or 0,
        "amsgrad": given.get("amsgrad", False),
        "max_grad_norm": max(0, values.get(f"{role}_grad_norm", 0)),
        "step_size": schedule.get("step_size", int(exponential)),
        "milestones": schedule.get("milestones", []),
        "gamma": schedule.get("gamma", 0.1),
    }


def _losses(values: Values, family: str) -> Values:
    weight, bands = values.get("lambda_aux", 1), values.get("use_subband_stft_loss", False)
    adversarial = _group(values, "generator_adv_loss_params", "average_by_discriminators loss_type")
    matching = _group(
        values, "feat_match_loss_params", "average_by_discriminators average_by_layers include_final_outputs"
    )
    if (values.get("discriminator_adv_loss_params") or {}) != adversarial:
        raise ValueError("generator_adv_loss_params and discriminator_adv_loss_params must be the same")
    loss = {
        "stft": weight * values.get("use_stft_loss", family != "hifigan") / (2 if bands else 1),
        "subband_stft": weight * bands / 2,
        "mel": weight * values.get("use_mel_loss", False),
        "adversarial": values.get("lambda_adv", 1),
        "adversarial_kind": adversarial.get("loss_type", "mse"),
        "average_critics": adversarial.get("average_by_discriminators", True),
        "feature_matching": values.get("use_feat_match_loss", False)
        * values.get("lambda_adv", 1)
        * values.get("lambda_feat_match", 1),
        "match_average_critics": matching.get("average_by_discriminators", True),
        "match_average_layers": matching.get("average_by_layers", True),
        "match_scores": matching.get("include_final_outputs", False),
    }
    for theirs, ours in (("stft_loss_params", "stft_resolutions"), ("subband_stft_loss_params", "subband_resolutions")):
        if sizes := _group(values, theirs, "fft_sizes hop_sizes win_lengths window"):
            if sizes.get("window", "hann") not in ("hann", "hann_window"):
                raise ValueError(f"`{theirs}.window: {sizes['window']}` is not supported; only hann is")
            loss[ours] = list(zip(sizes["fft_sizes"], sizes["hop_sizes"], sizes["win_lengths"], strict=True))
    if loss["mel"]:
        mel = peer_config.mel_settings(values.get("mel_loss_params") or values)
        loss["mel_features"] = mel | {
            "win_length": mel["win_length"] or mel["n_fft"],
            "fmax": mel["fmax"] or mel["sampling_rate"] / 2,
        }
    return loss


def training_settings(values: Values, path: Path) -> Values:
    mel_keys = [key for keys in peer_config.MEL_KEYS.values() for key in keys]
    with naming(path):
        if "upsample_rates" in values:
            raise ValueError(
                "the original HiFi-GAN's training settings are not read: `pwgan convert` its checkpoint and train "
                "--from the result, or start anew with --preset hifigan_v1, hifigan_v2 or hifigan_v3"
            )
        check_keys(
            values, [*RENAMED, *READ, *MEANINGLESS, *mel_keys, *(f"{role}_{key}" for role in ROLES for key in PER_ROLE)]
        )
        for key, allowed in (
            ("trim_silence", [False]),
            ("global_gain_scale", [1, 0]),
            ("generator_train_start_steps", [0, 1]),
        ):
            if values.get(key, allowed[0]) not in allowed:
                raise ValueError(f"`{key}: {values[key]}` is not supported, and ignoring it would change the result")
        if ignored := [key for key in values if key in MEANINGLESS]:
            notice(f"{path}: no meaning here, and ignored: {', '.join(ignored)}")
        try:
            family, mel = peer_config.family_in(values), peer_config.mel_settings(values)
            settings = {ours: values[key] for key, ours in RENAMED.items() if key in values}
            if DELAY in values:
                settings["discriminator_start"] = FromScratch(typed(values[DELAY], int, DELAY))
            if "batch_max_steps" in values:
                settings["crop_frames"] = values["batch_max_steps"] // mel["hop_length"]
            return settings | {
                "preset": PRESETS[family],
                "architecture": family,
                "features": mel,
                "model": peer_config.generator_settings(values, family)
                | peer_config.discriminator_settings(values, family),
                "weight_norm": (values.get("generator_params") or {}).get("use_weight_norm", True),
                "loss": _losses(values, family),
                **{f"{role}_optimizer": _optimizer(values, role) for role in ROLES},
            }
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"a value is missing or of the wrong kind ({error!r})") from error
