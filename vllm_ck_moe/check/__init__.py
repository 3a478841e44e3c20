"""`ck-moe check`: vLLM builds the model with no weights on a stand-in GPU, and the plugin decides as it always does."""
