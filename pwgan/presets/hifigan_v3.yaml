# HiFi-GAN V3: fewer stages and lighter blocks.
preset: hifigan_v1
model:
  channels: 256
  upsample_scales: [8, 4, 4]
  resblock_kernel_sizes: [3, 5, 7]
  resblock_dilations: [[1, 2], [2, 6], [3, 12]]
  use_additional_convs: false
