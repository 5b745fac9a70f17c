# The tiny preset, for the 200 demonstrations of `objdream collect libero --episodes 200`.
preset: tiny
annotate: {tracked_episodes: 20}
policy: {horizon: 4}
stage1: {steps: 1200}
stage2:
  steps: 4000
  noise_draws: 8
  augmentations: 1
  augment: {crop: 0.02}
stage3: {steps: 300}
