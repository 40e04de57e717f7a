"""Text from a language model: sampling and cached decoding."""

from ppfleetx.generation.completion import Completion
from ppfleetx.generation.generator import Generator
from ppfleetx.generation.sampling import Sampling, TokenScore

__all__ = ["Completion", "Generator", "Sampling", "TokenScore"]
