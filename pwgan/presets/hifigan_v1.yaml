# HiFi-GAN V1 on the Opencpop mel, trained as PaddleSpeech and parallel_wavegan train it.
architecture: hifigan
max_steps: 2500000
batch_size: 16
crop_frames: 64
generator_optimizer: {learning_rate: 2e-4, betas: [0.5, 0.9], milestones: [200000, 400000, 600000, 800000]}
discriminator_optimizer: {learning_rate: 2e-4, betas: [0.5, 0.9], milestones: [200000, 400000, 600000, 800000]}
loss:
  {mel: 45, adversarial: 1, average_critics: false, feature_matching: 2, match_average_critics: false, match_average_layers: false}
