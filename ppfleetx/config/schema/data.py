"""The keys under `Data.Train`, `Data.Eval` and `Data.Test`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from ppfleetx.config.schema import limits
from ppfleetx.config.schema.section import Section

Mode = Literal["Train", "Eval", "Test"]
MODES: tuple[str, ...] = get_args(Mode)
Transforms = Annotated[
    list[dict[str, dict[str, Any] | None] | str] | None,
    Field(description="Image transforms in order, each a name with its arguments."),
]
_FILLED_IN = "Filled in from the section's name."
_TOKENIZER = "A tokenizer file, folder or hub name. By default `Model.tokenizer`, else `Model.pretrained`."


class RowsKeys(Section):
    """What every dataset of rows takes. All but `path` are keyword arguments of `data.formats.rows.Rows`."""

    path: str | list[str] = Field(
        description="A JSON, JSON Lines, CSV, TSV, Parquet or Arrow file, a folder, a glob, a hub dataset, or a list."
    )
    columns: dict[str, str] | None = Field(None, description="Our field's name to the file's: `{prompt: question}`.")
    header: list[str] | None = Field(None, description="The columns' names, for a CSV or TSV file that has none.")
    quoted: bool | None = Field(
        None, description="Whether double quotes enclose cells. By default in CSV, and in TSV where they fit."
    )
    subset: str | None = Field(None, description="Which of a hub dataset's or a folder's subsets.")
    split: str | None = Field(None, description="Which of its splits. By default the one that suits the section.")
    held_out: float = Field(
        0.0, ge=0, lt=1, description="A share of the rows. `Train` leaves it out; `Eval` and `Test` read only it."
    )
    mode: Mode = Field("Train", description=_FILLED_IN)


class ChatRowsKeys(RowsKeys):
    chat: bool = Field(False, description="Give each row's `prompt` and `response` to the chat template, as turns.")
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Variables for the chat template, such as `{enable_thinking: false}`. A row's own win."
    )
    tokenizer: str | None = Field(None, description=_TOKENIZER)


class ImageRowsKeys(ChatRowsKeys):
    image_root: str | None = Field(None, description="Where images' paths start. By default at each row's file.")
    image_longest_edge: limits.Pixels | None = Field(
        None, description="Images are resized to this many pixels. By default `Model.image_longest_edge`."
    )


class JsonlDatasetKeys(ImageRowsKeys):
    """Rows of text, prompts with responses, chats or token ids."""

    name: str = "JsonlDataset"
    max_seq_len: limits.Positions = Field(
        1024, ge=2, description="Longer rows are cut to this many tokens, and counted in the log."
    )
    packing: bool = Field(False, description="Join a micro-batch's rows into sequences of up to `max_seq_len`.")


class PromptDatasetKeys(ImageRowsKeys):
    """Prompts for a model to continue, for reinforcement learning."""

    name: str = "PromptDataset"


class PreferenceDatasetKeys(ChatRowsKeys):
    """A prompt with a chosen and a rejected answer, for `DPOModule` and `RewardModule`."""

    name: str = "PreferenceDataset"
    max_seq_len: limits.Positions = Field(
        1024, ge=2, description="A prompt with its answer is cut to this many tokens."
    )


class DistillDatasetKeys(ChatRowsKeys):
    """Prompts for `DistillModule`. Each may have a response, and a privileged prompt for the teacher."""

    name: str = "DistillDataset"
    packing: bool = Field(False, description="Join a micro-batch's rows into sequences without padding.")


class GPTDatasetKeys(Section):
    """Windows over corpora that `ppfleetx preprocess`, PaddleFleetX or Megatron tokenized."""

    without_effect: ClassVar[dict[str, str]] = {
        "num_samples": "the data repeats for as long as the run needs it",
        "model_type": "the files hold token ids, whichever tokenizer made them",
    }

    name: str = "GPTDataset"
    input_dir: str | list[str] = Field(description="A corpus, as its folder or its prefix, or a list to blend.")
    weights: list[NonNegativeFloat] | None = Field(
        None, description="Each corpus's share of the training samples. By default its share of the tokens."
    )
    split: list[NonNegativeFloat] = Field(
        [969.0, 30.0, 1.0], min_length=1, max_length=3, description="Shares of documents for Train, Eval and Test."
    )
    max_seq_len: limits.Positions = Field(1024, description="Tokens in a sample.")
    eos_id: NonNegativeInt | None = Field(
        None, description="The token that ends a document; what follows it has no loss. By default the corpus's own."
    )
    separate_documents: bool = Field(
        False, description="Start attention and positions anew after each `eos_id`, so no document sees another."
    )
    mode: Mode = Field("Train", description=_FILLED_IN)
    seed: int = Field(1024, description="Seeds the order. By default `Global.seed`.")

    @field_validator("split", mode="before")
    @classmethod
    def _read_commas(cls, split: Any) -> Any:
        return split.split(",") if isinstance(split, str) else split

    @model_validator(mode="after")
    def _check_shares(self) -> GPTDatasetKeys:
        corpora = 1 if isinstance(self.input_dir, str) else len(self.input_dir)
        if self.weights is not None and (len(self.weights) != corpora or not any(self.weights)):
            raise ValueError(f"weights needs one number for each of the {corpora} entries of input_dir, not all 0")
        if not any(self.split):
            raise ValueError("split needs a share above 0")
        return self


_MASKED = "The share of the tokens that are predicted."
_NGRAMS = "The most words in one masked span. A span of n words has the odds 1/n."


class MaskedLMDatasetKeys(RowsKeys):
    """Rows of text or token ids for masked-language pretraining."""

    name: str = "MaskedLMDataset"
    max_seq_len: limits.Positions = Field(
        512, ge=3, description="Longer rows are cut to this many tokens, and counted in the log."
    )
    masked_lm_prob: float = Field(0.15, gt=0, le=1, description=_MASKED)
    whole_words: bool = Field(False, description="Mask all pieces of a word together. Otherwise each counts as a word.")
    max_ngrams: int = Field(1, ge=1, le=512, description=_NGRAMS)
    tokenizer: str | None = Field(None, description=_TOKENIZER)
    seed: int = Field(1024, description="Seeds the masks. By default `Global.seed`.")


class ErnieDatasetKeys(Section):
    """Pieces of a tokenized corpus's documents, with whole words masked."""

    without_effect: ClassVar[dict[str, str]] = {
        "num_samples": "the data repeats for as long as the run needs it",
        "share_folder": "no index is written",
    }

    name: str = "ErnieDataset"
    input_dir: str = Field(description="A corpus, as its folder or its prefix.")
    split: list[NonNegativeFloat] = Field(
        [949.0, 50.0, 1.0], min_length=1, max_length=3, description="Shares of documents for Train, Eval and Test."
    )
    max_seq_len: limits.Positions = Field(512, ge=16, description="The most tokens in a sample.")
    masked_lm_prob: float = Field(0.15, gt=0, le=1, description=_MASKED)
    short_seq_prob: float = Field(0.1, ge=0, le=1, description="The share of samples that get a random, lower limit.")
    max_ngrams: int = Field(3, ge=1, le=512, description=_NGRAMS)
    favor_longer_ngram: bool = Field(False, description="Give the longest span the odds of the shortest, and so on.")
    binary_head: bool = Field(False, description="Make pairs for `Model.binary_head`. By default as that key says.")
    tokenizer: str | None = Field(None, description="The corpus's tokenizer, if it has none beside it.")
    mode: Mode = Field("Train", description=_FILLED_IN)
    seed: int = Field(1024, description="Seeds the order and the masks. By default `Global.seed`.")

    @field_validator("split")
    @classmethod
    def _check_shares(cls, split: list[float]) -> list[float]:
        if not any(split):
            raise ValueError("must have a share above 0")
        return split


class TextClassificationDatasetKeys(RowsKeys):
    """Rows of a text, or a pair of texts, with a class or a score."""

    name: str = "TextClassificationDataset"
    max_seq_len: limits.Positions = Field(
        512, ge=1, description="Longer rows are cut to this, a pair from its longer text."
    )
    tokenizer: str | None = Field(None, description=_TOKENIZER)


GlueTask = Literal["CoLA", "SST2", "MRPC", "QQP", "STSB", "MNLI", "QNLI", "RTE", "WNLI"]


class GlueDatasetKeys(Section):
    """One of GLUE's tasks, from its unpacked folder."""

    name: str = "GlueDataset"
    task: GlueTask = Field(description="It is also accepted as the dataset's `name`.")
    root: str = Field(description="The task's folder.")
    split: str | None = Field(None, description="A file's name without `.tsv`. By default `train`, `dev` or `test`.")
    max_seq_len: limits.Positions = Field(
        128, ge=1, description="Longer rows are cut to this, a pair from its longer text."
    )
    tokenizer: str | None = Field(None, description=_TOKENIZER)
    mode: Mode = Field("Train", description=_FILLED_IN)


class CIFAR10Keys(Section):
    """CIFAR-10's Python release."""

    name: str = "CIFAR10"
    root: str = Field(description="The folder cifar-10-batches-py.")
    mode: Literal["train", "test"] | Mode = Field("Train", description="By default `train` in Train, else `test`.")
    transform_ops: Transforms = None


class GeneralClsDatasetKeys(Section):
    """Images listed in a text file with their labels."""

    name: str = "GeneralClsDataset"
    image_root: str = Field(description="The folder that the listed paths are relative to.")
    cls_label_path: str = Field(description="A text file with an image's path and its label on each line.")
    delimiter: str | None = Field(None, description="Between path and label. By default spaces, a tab, `,` or `;`.")
    multi_label: bool = Field(False, description="Labels are lists such as `3,17`, and become vectors of 0 and 1.")
    class_num: limits.Vocabulary | None = Field(None, description="The number of classes. Needed with `multi_label`.")
    transform_ops: Transforms = None


class ImageFolderKeys(Section):
    """Images in one folder for each class."""

    name: str = "ImageFolder"
    root: str = Field(description="A folder with one folder of images for each class.")
    classes: list[str | int] | None = Field(
        None, description="The class folders, in label order. By default all of them, sorted by name."
    )
    transform_ops: Transforms = None


class SamplerKeys(Section):
    """The order of samples and the size of batches."""

    name: Literal["GPTBatchSampler", "DistributedBatchSampler", "BatchSampler"] | None = Field(
        None, description="Accepted for older recipes. All three names give the same sampler."
    )
    batch_size: limits.Batch | None = Field(
        None, description="Samples for each data rank. By default `Global.local_batch_size`."
    )
    shuffle: bool | None = Field(
        None, description="Shuffle each pass. By default only `Train` is shuffled. A training corpus always is."
    )
    drop_last: bool = Field(False, description="Leave out the short last batch of each pass. Only training does.")
    consumed_samples: NonNegativeInt = Field(0, description="Start training this many samples into the data.")
    seed: int | None = Field(None, description="Seeds the order and random transforms. By default `Global.seed`.")


class LoaderKeys(Section):
    """How samples are read and joined."""

    without_effect: ClassVar[dict[str, str]] = {
        "return_list": "a batch keeps the form that its collator gives it",
        "use_shared_memory": "workers send their batches through pipes",
        "use_buffer_reader": "workers read ahead whenever num_workers is above 0",
        "persistent_workers": "workers always last until training ends",
    }

    num_workers: NonNegativeInt = Field(
        0, le=limits.WORKERS, description="Workers that read ahead. With 0 the training process reads the data."
    )
    prefetch_factor: limits.Workers = Field(2, description="Batches that each worker reads ahead.")
    timeout: NonNegativeFloat = Field(0, description="Seconds to wait for a worker's batch; 0 is no limit.")
    collate_fn: str | dict[str, Any] | None = Field(
        None, description="A function that joins samples, or a mapping with a class's `name` and its arguments."
    )


DATASETS: dict[str, type[BaseModel]] = {
    "JsonlDataset": JsonlDatasetKeys,
    "PromptDataset": PromptDatasetKeys,
    "PreferenceDataset": PreferenceDatasetKeys,
    "DistillDataset": DistillDatasetKeys,
    "GPTDataset": GPTDatasetKeys,
    "MaskedLMDataset": MaskedLMDatasetKeys,
    "ErnieDataset": ErnieDatasetKeys,
    "TextClassificationDataset": TextClassificationDatasetKeys,
    "GlueDataset": GlueDatasetKeys,
    "CIFAR10": CIFAR10Keys,
    "GeneralClsDataset": GeneralClsDatasetKeys,
    "ImageFolder": ImageFolderKeys,
}
