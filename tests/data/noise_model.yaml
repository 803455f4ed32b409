# tests/data/noise_model: `pwgan train --config tests/data/noise_model.yaml --max-minutes 60` on one core.
preset: opencpop
model: {layers: 14, stacks: 2, residual_channels: 32, gate_channels: 64, skip_channels: 32}
batch_size: 4
crop_frames: 64
avoid_silence: true
weight_by_length: true
eval_every: 2000
save_every: 2000
keep_checkpoints: 1
generator_optimizer: {learning_rate: 2e-3, schedule: linear, warmup_steps: 100}
loss: {adversarial: 0}
