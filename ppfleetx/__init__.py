"""A training engine for PaddlePaddle. Importing this package does not import Paddle."""

import sys
import warnings

from ppfleetx import _moved

__version__ = "0.1.0"

sys.meta_path.insert(0, _moved.Finder())

# Paddle warns on import about a compiler cache that only its own extension builder uses.
warnings.filterwarnings("ignore", message="No ccache found")
# Paddle 3.2 warns of each function whose arguments differ from PyTorch's.
warnings.filterwarnings("ignore", message=r"\s*Non compatible API")
