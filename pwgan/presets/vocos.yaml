# Vocos on the Opencpop mel.
architecture: vocos
weight_norm: false
max_steps: 1000000
batch_size: 16
crop_frames: 128
generator_optimizer: {kind: adamw, learning_rate: 5e-4, betas: [0.8, 0.9], weight_decay: 0.01, schedule: cosine}
discriminator_optimizer: {kind: adamw, learning_rate: 5e-4, betas: [0.8, 0.9], weight_decay: 0.01, schedule: cosine}
loss:
  mel: 45
  mel_features: {n_fft: 1024, hop_length: 256, win_length: 1024, num_mel_bins: 100, mel_scale: htk, mel_norm: null, mel_floor: 1e-7}
  adversarial: 1
  adversarial_kind: hinge
  feature_matching: 1
  match_average_layers: false
  match_scores: true
