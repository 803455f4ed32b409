# PaddleSpeech's Opencpop recipe. The model's and the mel's defaults are the recipe's too.
architecture: pwgan
max_steps: 400000
batch_size: 8
crop_frames: 199
discriminator_start: 100000
eval_every: 1000
save_every: 5000
keep_checkpoints: 10
generator_optimizer: {learning_rate: 1e-4, eps: 1e-6, max_grad_norm: 10, step_size: 200000}
discriminator_optimizer: {learning_rate: 5e-5, eps: 1e-6, max_grad_norm: 1, step_size: 200000}
loss: {stft: 1, adversarial: 4}
