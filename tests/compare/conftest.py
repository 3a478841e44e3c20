import importlib.util

import tests.plugin.conftest  # noqa: F401 (with no GPU, it selects the platform in examples/no_gpu)

if importlib.util.find_spec("vllm") is None:
    collect_ignore = ["test_engine.py", "test_gpu_accuracy.py"]
