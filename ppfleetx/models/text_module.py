"""What the modules that read raw text share."""

from __future__ import annotations

from ppfleetx.data.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.log import notice
from ppfleetx.models.language_module import GPTModule

GPT2 = "openai-community/gpt2"
_GPT2_SIZES = range(50257, 51201)  # as it is, and as PaddleFleetX's recipes pad it


class TextModule(GPTModule):
    def _find_tokenizer(self) -> Tokenizer | None:
        """PaddleFleetX's recipes name no tokenizer, because theirs is always GPT-2's."""
        tokenizer = super()._find_tokenizer()
        if tokenizer is not None or self._keys.get("vocab_size") not in _GPT2_SIZES:
            return tokenizer
        try:
            tokenizer = Tokenizer.load(GPT2)
        except UserError as error:
            notice(f"Model.tokenizer is not set, and GPT-2's cannot be had, so only token ids can be used. ({error})")
            return None
        notice(f"Model.tokenizer is not set, so it is {GPT2}, as in PaddleFleetX.")
        return tokenizer

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ConfigError(
                f"{type(self).__name__} needs a tokenizer to read text, and the model has none. Set Model.tokenizer."
            )
        return self.tokenizer
