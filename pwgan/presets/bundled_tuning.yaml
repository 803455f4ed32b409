# The bundled model's second stage, for smoothed mels: `--from` the result of `bundled`, in two processes.
preset: bundled
max_steps: 8000
batch_size: 1
pitch_batch_size: 16
phase_batch_size: 14
mixed_precision: "no"
eval_every: 8000
save_every: 500
generator_optimizer: {learning_rate: 3e-2}  # fine-tuning takes a tenth
augment: {synthetic: 0.25, room: 0.15, blur: 0.75}
