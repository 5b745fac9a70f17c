# StarVLA's recipe for RoboTwin 2.0: three views, and chunks of 50 absolute joint targets.
preset: paper
data: {cameras: [head_camera, left_camera, right_camera]}
policy: {horizon: 50}
training: {held_out: 0}
stage1: {steps: 30000}
stage2: {steps: 150000, batch_size: 32}
stage3: {steps: 10000, batch_size: 32}
