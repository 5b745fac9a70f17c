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
  opening: "<|im_start|>User: "
  before_image: <fake_token_around_image><global-img>
  after_image: <fake_token_around_image>
  action_prompt: "<end_of_utterance>\nAssistant:"
policy: {expert_width: 256, expert_heads: 4, object_width: 256, routing_width: 64}
stage1: {most_steps: 5000, batch_size: 16, learning_rate: 1.0e-3, reuse: 4}
stage2: {most_steps: 20000, batch_size: 8, learning_rate: 2.0e-4, vlm_learning_rate: 2.0e-5, augmentations: 2}
stage3: {most_steps: 3000, batch_size: 8, noise_draws: 8}
