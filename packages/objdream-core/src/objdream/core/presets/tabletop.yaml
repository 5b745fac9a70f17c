# The tabletop's recipe, for 900 demonstrations. Its augmentation imitates the shifts of camera, light, background,
# noise and language.
preset: tiny
annotate: {tracked_episodes: 40, masked_episodes: 160}
policy: {horizon: 4}  # the hand moves 4 cm a step, so it must look again soon
stage1:
  steps: 1500
  background_share: 0.5
  augment: {camera: 0.15, tint: 0.15, blur: 0.8, overlay: 0.3}
stage2:
  steps: 4000
  noise_draws: 8
  augmentations: 1
  single_frame_share: 0.05
  reference_dropout: 0.5
  self_labelling: true
  geometry_weight: 5
  stray_tokens: 4
  augment: {crop: 0.05, camera: 0.15, tint: 0.15, blur: 0.8, overlay: 0.5}
stage3: {steps: 300}
