annotate:
  parser: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
  detector: IDEA-Research/grounding-dino-tiny
  tracker: facebook/sam2.1-hiera-tiny
  tracked_frames: 1200  # about five minutes on two cores
encoder:
  backbone: facebook/sam2.1-hiera-tiny
  image_size: 128
  reference: facebook/dinov2-small
  reference_size: 112
  text: sentence-transformers/all-MiniLM-L6-v2
  width: 64
  spatial_layers: 1
  temporal_layers: 1
vlm:
  model: sentence-transformers/all-MiniLM-L6-v2
  architecture:
    model_type: qwen3_vl
    image_token_id: 1
    text_config:
      vocab_size: 30522
      hidden_size: 96
      intermediate_size: 192
      num_hidden_layers: 3
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 24
      rope_parameters: {rope_type: default, rope_theta: 100.0, mrope_section: [4, 4, 4], mrope_interleaved: true}
    vision_config:
      depth: 2
      hidden_size: 48
      intermediate_size: 96
      num_heads: 2
      patch_size: 16
      out_hidden_size: 96
      num_position_embeddings: 16
      deepstack_visual_indexes: [0]
  image_tower: sam2
  train_embeddings: false
  image_size: 64
  opening: ""
  before_image: "[CLS]"
  after_image: ""
  action_prompt: "[SEP]"
policy: {expert_width: 96, expert_heads: 4, object_width: 96, routing_width: 16, mask_size: 16}
stage1: {least_steps: 1000, most_steps: 3000, batch_size: 16, optimiser: muon, learning_rate: 6.0e-3, reuse: 6}
stage2:
  least_steps: 1200
  most_steps: 12000
  batch_size: 32
  noise_draws: 2
  optimiser: muon
  learning_rate: 6.0e-3
  vlm_learning_rate: 6.0e-3
  learning_rate_steps: 1200
  averaging: true
  weight_decay: 0.05
  augmentations: null
  samples_per_frame: 4  # encoding a frame takes as long as training on four samples
  action_weight: 40  # a VLM this small would otherwise spend itself on masks
stage3: {least_steps: 150, most_steps: 2000, batch_size: 32, learning_rate: 2.0e-4, noise_draws: 8}
