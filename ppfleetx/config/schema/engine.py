"""The keys of the sections `Global`, `Engine`, `Distributed` and `Profiler`."""

from __future__ import annotations

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ppfleetx.config.schema import limits
from ppfleetx.config.schema.section import Section
from ppfleetx.config.yaml_io import read_number
from ppfleetx.fileio import is_url
from ppfleetx.log import without_credentials

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DERIVED: Any = None
"""The default of a key that `resolve` always works out, so that its type has no None."""


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.replace(" ", "").lower()
    if (number := read_number(text)) is not None:
        return number
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    part = r"(\d+(?:\.\d+)?)([dhms])"
    if not re.fullmatch(f"({part})+", text):
        raise ValueError("must be seconds, or a time such as 90m, 3h, 1h30m or 01:30:00")
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in re.findall(part, text))


Duration = Annotated[PositiveFloat, BeforeValidator(_seconds)]
CountOrOff = Annotated[NonNegativeInt, BeforeValidator(lambda value: 0 if value == -1 else value)]
"""PaddleFleetX writes -1 where we write 0."""
FolderName = Annotated[str, Field(min_length=1)]


class GlobalKeys(Section):
    """The device, the seed and the batch sizes."""

    without_effect: ClassVar[dict[str, str]] = dict.fromkeys(
        ["enable_cublas_tensor_op_math", "gemm_use_half_precision_compute_type"], "Paddle's flags go into Global.flags"
    )

    device: str = "auto"
    """`auto` (a GPU if there is one), `cpu`, `gpu`, or another Paddle device."""
    seed: int = Field(1024, ge=0, lt=2**32)
    """Decides the initial weights, the order of samples and dropout."""
    global_batch_size: limits.Batch = _DERIVED
    """Samples per update. If it is written, it stays the same on any number of ranks."""
    local_batch_size: limits.Batch = _DERIVED
    """Samples per update on each data rank. Write this or `global_batch_size`."""
    micro_batch_size: limits.Batch = _DERIVED
    """Samples per forward pass. By default the local batch, or under a pipeline a part of it for each stage."""
    peak_tflops: PositiveFloat | None = None
    """One rank's peak rate in this precision, for MFU. By default a known GPU's, or one measured on a CPU."""
    flags: dict[str, Any] = Field(default_factory=dict)
    """Paddle's `FLAGS_*` settings."""
    binary_head: bool | None = None
    """The older place of `Model.binary_head`."""

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        device = device.lower()
        if device.startswith("cuda") or not re.fullmatch(r"[a-z0-9_]+(:[0-9]+)?", device):
            raise ValueError("must be auto, cpu, gpu or the name of another Paddle device")
        return device


class PrecisionKeys(Section):
    """Mixed precision. Weights and gradient sums stay in float32."""

    without_effect: ClassVar[dict[str, str]] = {
        "use_main_grad": "gradients are always summed in float32",
        "use_fp16_guard": "the two lists decide which operators run in half precision",
    }

    enable: bool = False
    """Whether to compute in `dtype`."""
    dtype: Literal["float16", "bfloat16"] = "float16"
    """The half-precision type. Only float16 needs loss scaling."""
    level: Annotated[Literal["O1", "O2"], BeforeValidator(lambda level: str(level).upper())] = "O2"
    """O1 casts the operators on the white list; O2 casts all but those on the black list."""
    scale_loss: PositiveFloat = 32768.0
    """The first loss scale."""
    scale_growth_interval: PositiveInt = 1000
    """Updates without an overflow after which the loss scale doubles."""
    min_scale: PositiveFloat = 1.0
    """The lowest loss scale."""
    custom_white_list: list[str] = Field(default_factory=list)
    """More operators to run in `dtype`. On CPU only matmuls, convolutions and attention can."""
    custom_black_list: list[str] = Field(default_factory=list)
    """More operators to keep in float32."""
    use_pure_fp16: bool | None = None
    """The older name of `enable`."""

    @model_validator(mode="after")
    def _check_together(self) -> PrecisionKeys:
        if self.min_scale > self.scale_loss:
            raise ValueError(f"min_scale ({self.min_scale:g}) must not exceed scale_loss ({self.scale_loss:g})")
        if both := sorted(set(self.custom_white_list) & set(self.custom_black_list)):
            raise ValueError(f"{both[0]} is in both custom_white_list and custom_black_list. Keep it in one")
        return self


class SaveLoadKeys(Section):
    """Checkpoints. Training always ends with one."""

    output_dir: FolderName = "./output"
    """The run's folder."""
    ckpt_dir: FolderName | None = None
    """A checkpoint, or another run's folder, to start from."""
    save_steps: CountOrOff = 0
    """Updates between checkpoints. 0 is never."""
    save_epoch: Annotated[NonNegativeInt, BeforeValidator(lambda value: 1 if value == -1 else value)] = 1
    """In epoch mode, epochs between checkpoints. 0 is never."""
    keep_last: PositiveInt | None = None
    """How many of the newest checkpoints to keep. By default all."""
    keep_best: NonNegativeInt = 0
    """How many checkpoints with the best `Engine.monitor.metric` to keep besides."""
    max_total_gb: PositiveFloat | None = None
    """Older checkpoints are removed to stay under this size. The newest never is."""
    async_save: bool = True
    """Write in the background, so that training waits only for a copy in memory."""
    resume: Literal["auto", "never"] = "auto"
    """`auto` continues from the newest complete checkpoint in `output_dir`."""
    weights_only: bool = False
    """Take only the weights from `ckpt_dir`, and start a new run at step 0."""
    mirror: FolderName | None = None
    """A URL such as `s3://bucket/run`. Checkpoints are [uploaded there](object-storage.md), and resumed from there."""
    mirror_timeout: Duration = 600.0
    """How long a run that is ending or stopping waits for its last upload: seconds, or a time such as `30m`."""

    @field_validator("mirror")
    @classmethod
    def _check_mirror(cls, url: str | None) -> str | None:
        # These name a user or a container before an @, which is no secret.
        bare = re.sub(r"^((?:abfss?|hdfs|sftp|ssh)://)[\w.-]+@", r"\1", url or "")
        if without_credentials(bare) != bare:
            raise ValueError(
                "the URL holds credentials or a query, which would be saved with the config. Set them in the "
                "environment, as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL for S3"
            )
        if is_url(url) and not re.match(r"[\w+.-]+://(?!.*::).*[^/]", bare):
            raise ValueError("must be a URL such as s3://bucket/run")
        return url


class MonitorKeys(Section):
    """How evaluations are compared, for `keep_best`, `early_stopping` and `ReduceOnPlateau`."""

    metric: str = "loss"
    """Any number in an evaluation's line of metrics.jsonl, such as `accuracy` or `code/loss`."""
    mode: Literal["min", "max"] = _DERIVED
    """Which values are better. It is `min` for a loss or a perplexity, and must be written for any other metric."""


class EarlyStoppingKeys(Section):
    """Ending a run, with a checkpoint, when `monitor.metric` no longer improves."""

    patience: PositiveInt | None = None
    """Evaluations in a row without an improvement after which to stop. By default the run goes on."""
    min_delta: NonNegativeFloat = 0.0
    """The amount by which an improvement must beat the best so far."""


class CallbackKeys(Section):
    """A callback. Other keys are its constructor's arguments."""

    model_config = ConfigDict(extra="allow")

    name: Any
    """`package.module:Class` or `path/file.py:Class`."""


class EngineKeys(Section):
    """How long to train, and how often to log and evaluate."""

    run_mode: Literal["step", "epoch"] = "step"
    """Whether the run's length, `eval_freq` and saving count updates or epochs."""
    max_steps: Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == -1 else value)] = None
    """The number of updates: 500,000 by default in step mode."""
    num_train_epochs: PositiveInt | None = None
    """Passes over the data: one by default in epoch mode. In step mode, data repeats unless this is written.
    `GPTDataset` and `ErnieDataset` repeat in step mode even then."""
    logging_freq: PositiveInt = 1
    """Updates between log lines."""
    report_to: Annotated[
        list[Literal["tensorboard", "wandb", "mlflow"]],
        BeforeValidator(lambda one: [one] if isinstance(one, str) else one),
    ] = Field(default_factory=list)
    """Any of `tensorboard`, `wandb` and `mlflow`, which then get the log too. Each needs the extra of its name."""
    eval_freq: CountOrOff = 0
    """Updates between evaluations, or epochs in epoch mode. 0 is never."""
    eval_iters: CountOrOff = 0
    """Global batches per evaluation. 0 is all of them."""
    test_iters: CountOrOff = _DERIVED
    """Global batches to predict. 0 is all of them. By default ten times `eval_iters`."""
    accumulate_steps: PositiveInt = _DERIVED
    """Always `local_batch_size` divided by `micro_batch_size`."""
    max_nonfinite_steps: PositiveInt = 5
    """The run stops after this many non-finite updates in a row (in float16, at the lowest scale)."""
    time_limit: Duration | None = None
    """Save and stop after this long: seconds, or a time such as `90m`, `3h` or `01:30:00`."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep an exponential moving average of the weights with this decay, and evaluate, export and serve that."""
    sync_batch_norm: bool = False
    """Take batch normalisation's statistics over all data ranks."""
    callbacks: list[CallbackKeys] = Field(default_factory=list)
    """Your own callbacks: each a name, or a mapping of `name` and arguments."""
    mix_precision: PrecisionKeys = Field(default_factory=PrecisionKeys)
    save_load: SaveLoadKeys = Field(default_factory=SaveLoadKeys)
    monitor: MonitorKeys = Field(default_factory=MonitorKeys)
    early_stopping: EarlyStoppingKeys = Field(default_factory=EarlyStoppingKeys)

    @field_validator("callbacks", mode="before")
    @classmethod
    def _allow_bare_names(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [{"name": entry} if isinstance(entry, str | type) else entry for entry in value]


class ShardingKeys(Section):
    """Data parallelism in which each rank keeps only a share of the training state."""

    sharding_degree: PositiveInt = 1
    """The ranks that share one copy of the state."""
    sharding_stage: int = Field(default=1, ge=1, le=3)
    """1 shards the optimizer's state, 2 also the gradients, 3 also the weights. It has no effect at degree 1."""
    sharding_offload: bool = False
    """Keep the optimizer's state off the device between updates."""
    reduce_overlap: bool = False
    """Reduce gradients during the backward pass, as stages 2 and 3 and a module with `static_graph` always do."""
    broadcast_overlap: bool = False
    """Gather sharded weights beside the computation, as a module with `static_graph` always does."""


class RayGroupKeys(Section):
    """What Ray reserves for each device of a group. On a CPU cluster, each rank or server's shard counts as one."""

    cpus: PositiveInt = 1
    """CPUs for each device. They are its threads too, unless `OMP_NUM_THREADS` is set."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Further Ray resources for each device, such as `{"accelerator_type:H100": 0.001}`. They choose the nodes."""


class RayServerKeys(RayGroupKeys):
    """Where the servers that the job starts for this role go."""

    apart: bool = False
    """Give them devices of their own. Otherwise they share the trainer's, on each of its nodes."""


class RayKeys(Section):
    """Placement under [`train --ray`](ray.md)."""

    timeout: Duration = 600.0
    """How long to wait for resources that are busy, or for a lost node's replacement."""
    autoscaling: bool = False
    """Wait also for resources that the cluster does not have yet, and do not refuse the job."""
    node_restarts: NonNegativeInt = 3
    """How often to start again after a node is lost. A rank's own failure counts against `--max-restarts`."""
    pass_env: list[str] = Field(default_factory=list)
    """Names of further environment variables to pass from the command to the ranks and servers."""
    trainer: RayGroupKeys = Field(default_factory=RayGroupKeys)
    rollout: RayServerKeys = Field(default_factory=RayServerKeys)
    teacher: RayServerKeys = Field(default_factory=RayServerKeys)
    reward: RayServerKeys = Field(default_factory=RayServerKeys)


class DistributedKeys(Section):
    """The layout. The degrees, but for `ep_degree`, multiply to the number of ranks."""

    without_effect: ClassVar[dict[str, str]] = {
        "hcg": "fleet's own groups are always used",
        "pp_recompute_interval": "Model.use_recompute works the same with and without a pipeline",
        "fuse_sequence_parallel_allreduce": "those gradients are always reduced once per update",
    }

    dp_degree: PositiveInt = _DERIVED
    """Copies of the model. By default, as many as the ranks allow."""
    mp_degree: PositiveInt = 1
    """The ranks that split each layer (tensor parallelism)."""
    pp_degree: PositiveInt = 1
    """Pipeline stages."""
    cp_degree: PositiveInt = 1
    """The ranks that [share each sequence](parallelism.md#context-parallelism) by position."""
    ep_degree: PositiveInt = 1
    """The data ranks over which each layer's [experts](experts.md) are spread. It divides them, and adds no ranks."""
    virtual_pp_degree: PositiveInt = 1
    """Parts of the model on each stage of an interleaved pipeline. Also read from `Model`."""
    sequence_parallel: bool = False
    """Split activations along the sequence among the `mp_degree` ranks. Also read from `Model`."""
    tensor_fusion: bool = False
    """Reduce gradients in a few large buffers, which is always done. Also read from `Optimizer` and `Fused`."""
    timeout: Duration = 1800.0
    """How long a rank waits for the others: seconds, or a time such as `30m`."""
    sharding: ShardingKeys = Field(default_factory=ShardingKeys)
    ray: RayKeys | None = None


class SummaryKeys(Section):
    """The tables that the profiler prints."""

    overview: bool = True
    """Time by kind of event."""
    model: bool = True
    """Time by part of the step."""
    kernel: bool = True
    """Time by device kernel."""
    op: bool = True
    """Time by operator."""
    device: bool = False
    """How busy each device was."""
    dist: bool = False
    """Communication, and its overlap with computation."""
    mem: bool = False
    """Memory by operator."""
    memcpy: bool = False
    """Copies to and from the device."""
    udf: bool = False
    """Spans that your own code recorded."""


class ProfilerKeys(Section):
    """A trace of a few steps."""

    enable: bool = False
    """Whether to profile."""
    scheduler: list[NonNegativeInt] = Field(default_factory=lambda: [1, 5])
    """The first step to record, counted from 0, and the step before which to stop."""
    profiler_log: FolderName = "./profiler_log"
    """The folder for the traces."""
    record_shapes: bool = True
    """Record the shapes of each operator's inputs."""
    profile_memory: bool = True
    """Record allocations."""
    detailed: bool = False
    """Print every table."""
    summary: SummaryKeys = Field(default_factory=SummaryKeys)

    @field_validator("scheduler")
    @classmethod
    def _check_window(cls, window: list[int]) -> list[int]:
        if len(window) != 2 or window[0] >= window[1]:
            raise ValueError("must be [first step, a later step]")
        return window
