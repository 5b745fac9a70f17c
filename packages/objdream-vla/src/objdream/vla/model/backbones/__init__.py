"""The pretrained vision-language models, and their routed forward pass."""
