"""The `ck-moe bench` command. Importing this package imports neither torch nor vLLM."""
