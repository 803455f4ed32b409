# Multi-band MelGAN on the Opencpop mel.
architecture: melgan
max_steps: 1000000
batch_size: 64
crop_frames: 128
discriminator_start: 200000
generator_optimizer: {learning_rate: 1e-3, eps: 1e-7, amsgrad: true, milestones: [100000, 200000, 300000, 400000, 500000, 600000]}
discriminator_optimizer: {learning_rate: 1e-3, eps: 1e-7, amsgrad: true, milestones: [100000, 200000, 300000, 400000, 500000, 600000]}
loss: {stft: 0.5, subband_stft: 0.5, adversarial: 2.5}
