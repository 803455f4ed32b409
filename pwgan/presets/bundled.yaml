# The bundled model: `pwgan train --preset bundled --from scratch`, on the recordings that its card lists.
preset: singing
max_steps: 10000
pitch_batch_size: 32
phase_batch_size: 14
mixed_precision: bf16
eval_every: 10000
save_every: 1000
augment: {synthetic: 0.3, blur: 0.6}
