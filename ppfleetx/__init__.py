"""A training engine for PaddlePaddle. Importing this package does not import Paddle."""

import sys
import warnings

from ppfleetx import _fleetx_paths, _moved

__version__ = "0.2.0"

sys.meta_path[:0] = [_moved.Finder(), _fleetx_paths.Finder()]

# Paddle warns on import about a compiler cache that only its own extension builder uses.
warnings.filterwarnings("ignore", message="No ccache found")
# Paddle 3.2 warns of each function whose arguments differ from PyTorch's.
warnings.filterwarnings("ignore", message=r"\s*Non compatible API")
