# The tabletop's recipe, for 600 demonstrations. Its augmentation imitates the shifts of camera, light, background,
# noise and language.
preset: tiny
annotate: {tracked_episodes: 60}
policy: {horizon: 8}
stage1:
  steps: 1500
  background_share: 0.4
  augment: {camera: 0.15, tint: 0.15, blur: 0.8, overlay: 0.3}
stage2:
  steps: 4000
  noise_draws: 8
  augmentations: 1
  stray_tokens: 4
  augment: {crop: 0.05, camera: 0.15, tint: 0.15, blur: 0.8, overlay: 0.5}
stage3: {steps: 300}
