# What the bundled model was trained with: `singing`, in larger batches, on a GPU.
preset: singing
max_steps: 100000
batch_size: 48
pitch_batch_size: 96
crop_frames: 96
num_workers: 3
eval_every: 100000
save_every: 100000
