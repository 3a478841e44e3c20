import sys
from pathlib import Path

# The GPU-less platform and the tiny models are shared with the example.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
