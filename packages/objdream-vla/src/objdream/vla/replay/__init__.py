"""`objdream replay`: a trained policy on recorded episodes, in open loop."""
