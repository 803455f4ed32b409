# `singing` on the 44.1 kHz mel of OpenUtau's DiffSinger voices.
preset: singing
features:
  sampling_rate: 44100
  n_fft: 2048
  hop_length: 512
  win_length: 2048
  num_mel_bins: 128
  fmin: 40
  fmax: 16000
  log_base: e
  mel_floor: 1e-5
  center: false
# OpenUtau always gives F0, and this mel's long window leaves less to phase, so passes stand in for the phase network.
model: {phase_bins: 0, source_passes: 12, source_channels: 192, source_dilations: [1, 1, 2, 1], pitch_dilations: [1, 1, 2, 4]}
pitch_batch_size: 56
phase_batch_size: 0
generator_optimizer: {learning_rate: 3e-3}
crop_frames: 40
loss:
  loudness: 30
  edge_frames: 3
  stft_resolutions: [[2048, 240, 1200], [4096, 480, 2400], [1024, 100, 480]]
