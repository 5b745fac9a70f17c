# StarVLA's recipe for LIBERO. The paper trains it on 8 GPUs; fewer accumulate gradients to the same batch.
preset: paper
policy: {horizon: 8}
training: {held_out: 0}
stage1: {steps: 30000}
stage2: {steps: 80000, batch_size: 128}
stage3: {steps: 10000, batch_size: 128}
