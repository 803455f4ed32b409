# The bundled model's last stage of training: `singing`, with more synthetic notes and more work on the pitch head.
preset: singing
model: {source_passes: 16}
max_steps: 100000
batch_size: 2
pitch_batch_size: 56
crop_frames: 80
eval_every: 100000
generator_optimizer: {learning_rate: 1e-3}
augment: {synthetic: 0.4}
