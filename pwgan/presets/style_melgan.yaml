# StyleMelGAN on the Opencpop mel. A crop is a whole number of noise steps, of 88 frames each.
architecture: style_melgan
max_steps: 1500000
batch_size: 32
crop_frames: 176
discriminator_start: 100000
generator_optimizer: {learning_rate: 1e-4, betas: [0.5, 0.9], milestones: [100000, 300000, 500000, 700000, 900000]}
discriminator_optimizer: {learning_rate: 2e-4, betas: [0.5, 0.9], milestones: [200000, 400000, 600000, 800000]}
loss: {stft: 1, adversarial: 1, average_critics: false}
