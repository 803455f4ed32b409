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
model: {source_passes: 12, pitch_dilations: [1, 1, 2, 4]}
crop_frames: 40
loss:
  edge_frames: 3
  stft_resolutions: [[2048, 240, 1200], [4096, 480, 2400], [1024, 100, 480]]
