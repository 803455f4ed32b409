# HiFi-GAN V2: V1 at a quarter of the width.
preset: hifigan_v1
model: {channels: 128}
