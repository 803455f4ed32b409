# The harmonic source on spectral losses: minutes on a CPU.
architecture: pwgan
model:
  source: harmonic
  layers: 0
  source_passes: 5
  source_channels: 128
  source_dilations: [1, 2, 1]
  phase_bins: 40
weight_norm: false
max_steps: 5000
batch_size: 3
pitch_batch_size: 24
phase_batch_size: 12
crop_frames: 72
avoid_silence: true
weight_by_length: true
eval_every: 500
save_every: 500
generator_optimizer:
  {kind: muon, learning_rate: 6e-3, betas: [0.8, 0.99], weight_decay: 0.01, max_grad_norm: 5, schedule: linear, warmup_steps: 50}
discriminator_optimizer: {kind: adamw, learning_rate: 5e-4, betas: [0.8, 0.99], max_grad_norm: 10, schedule: linear}
loss: {stft: 1, harmonics: 1, onsets: 0.5, loudness: 60, loudness_excess: 2, restoration: 3, pitch: 1, phase: 2, equal_levels: true, edge_frames: 4}
augment: {speed: 0.6, tone: 1, synthetic: 0.2, blur: 0.5}
