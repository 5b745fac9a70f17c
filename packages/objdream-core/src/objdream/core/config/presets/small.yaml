annotate:
  parser: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
  detector: IDEA-Research/grounding-dino-tiny
  tracker: facebook/sam2.1-hiera-tiny
encoder:
  backbone: facebook/sam2.1-hiera-tiny
  reference: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
  width: 128
  spatial_layers: 2
  temporal_layers: 1
vlm:
  model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  layers: 12  # of 30, which makes a step on a CPU less than half as long
  image_tower: frozen
  train_embeddings: false
  opening: "<|im_start|>User: "
  before_image: <fake_token_around_image><global-img>
  after_image: <fake_token_around_image>
  action_prompt: "<end_of_utterance>\nAssistant:"
policy: {expert_width: 256, expert_heads: 4, object_width: 256, routing_width: 64}
stage1: {most_steps: 5000, batch_size: 16, optimiser: muon, learning_rate: 3.0e-3, reuse: 6}
stage2:
  epochs: 20
  most_steps: 20000
  batch_size: 16
  noise_draws: 2
  optimiser: muon
  learning_rate: 3.0e-3
  learning_rate_steps: 1000
  vlm_learning_rate: 1.0e-4
  averaging: true
  weight_decay: 0.05
  augmentations: null
  action_weight: 40
stage3: {least_steps: 100, epochs: 2, most_steps: 3000, batch_size: 16, noise_draws: 8}
