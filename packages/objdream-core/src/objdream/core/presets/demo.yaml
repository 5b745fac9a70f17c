# What `objdream demo` changes in the tiny preset, to fit a quarter of an hour on two CPU cores.
preset: tiny
annotate:
  tracked_episodes: 30
  masked_episodes: 100
policy:
  horizon: 8  # a chunk must last twice as long as the call that makes the next
stage2:
  steps: 4500
  noise_draws: 8
  committed_share: 0.5
  augmentations: 1
  reference_dropout: 0.5
  self_labelling: true
  # A crop moves objects in the picture, and this camera never moves.
  augment: {crop: 0.02}
stage3:
  steps: 500
