"""PaddleFleetX's `GPTTokenizer`, as its scripts use it."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ppfleetx.config.fleetx import GPT2
from ppfleetx.data.text.tokenizer import Tokenizer


class GPTTokenizer(Tokenizer):
    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str]) -> Tokenizer:
        """`gpt2`, or whatever `Tokenizer.load` takes."""
        return cls.load(GPT2 if name == "gpt2" and not os.path.exists(name) else name)

    @property
    def eos_token_id(self) -> int | None:
        return self.eos_id

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(
        self, text: str, text_pair: str | None = None, padding: bool = False, return_attention_mask: bool = False
    ) -> dict[str, list[int]]:
        """One text or pair, which `padding` therefore leaves as it is."""
        encoding = self.backend.encode(text, text_pair)
        fields = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}
        return fields | ({"attention_mask": encoding.attention_mask} if return_attention_mask else {})

    def convert_ids_to_string(self, ids: Iterable[int]) -> str:
        return self.decode(ids)
