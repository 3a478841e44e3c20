"""Reading MoE checkpoints, with no GPU and no vLLM."""
