"""The largest sizes that a config may give. Far above real models, they refuse a slip before it fills memory."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

LAYERS = 2**12
HEADS = 2**12
WIDTH = 2**20
VOCABULARY = 2**24
POSITIONS = 2**26
EXPERTS = 2**14
LORA_RANK = 2**14
PIXELS = 2**15
BATCH = 2**24
COPIES = 2**16
WORKERS = 2**12

Layers = Annotated[int, Field(gt=0, le=LAYERS)]
Heads = Annotated[int, Field(gt=0, le=HEADS)]
Width = Annotated[int, Field(gt=0, le=WIDTH)]
Vocabulary = Annotated[int, Field(gt=0, le=VOCABULARY)]
"""Also a number of classes."""
Positions = Annotated[int, Field(gt=0, le=POSITIONS)]
Experts = Annotated[int, Field(ge=0, le=EXPERTS)]
Pixels = Annotated[int, Field(gt=0, le=PIXELS)]
Batch = Annotated[int, Field(gt=0, le=BATCH)]
Copies = Annotated[int, Field(gt=0, le=COPIES)]
"""Of texts that are generated from one prompt."""
Workers = Annotated[int, Field(gt=0, le=WORKERS)]
