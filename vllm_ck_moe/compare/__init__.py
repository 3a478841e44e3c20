"""`ck-moe compare`: serving accuracy beside stock vLLM's. Nothing here imports torch or vLLM."""


class CompareError(Exception):
    """Why there is no verdict, in one line."""
