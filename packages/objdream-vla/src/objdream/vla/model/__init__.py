"""The paper's mathematics, and nothing else."""
