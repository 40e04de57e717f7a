"""Every name of Paddle's that we use and that it does not promise to keep.

Importing this module checks that all exist, since writing to one that was renamed would fail silently. Other files
reach them through here. The exceptions are subclasses, whose names are listed at the end, and the CPU backend.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from typing import Any

import paddle

from ppfleetx.errors import InstallError


@functools.cache
def _owner(path: str) -> Any:
    try:
        return pkgutil.resolve_name(f"paddle.{path}")
    except (ImportError, AttributeError):
        return None


@functools.cache
def _instance_names(owner: Any) -> set[str]:
    """A class does not know its instances' attributes, but its methods name them."""
    methods = [inspect.unwrap(value) for kind in getattr(owner, "__mro__", ()) for value in vars(kind).values()]
    return {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}


def require(path: str, names: str) -> Any:
    """The module or class `paddle.PATH`, which must have these names."""
    owner = _owner(path)
    if missing := [name for name in names.split() if not hasattr(owner, name) and name not in _instance_names(owner)]:
        raise InstallError(
            f"PaddlePaddle {paddle.__version__} has no paddle.{path}.{missing[0]}, which ppfleetx needs. "
            'Install a release that ppfleetx was tested with, as `pip install ".[cpu]"` does.'
        )
    return owner


class Attribute:
    """Of the instances of a class. Calling it calls the method of that name."""

    def __init__(self, path: str, name: str) -> None:
        self.owner, self.name = require(path, name), name

    def __call__(self, instance: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(instance, self.name)(*args, **kwargs)

    def of(self, instance: Any, *default: Any) -> Any:
        return getattr(instance, self.name, *default)

    def set(self, instance: Any, value: Any) -> None:
        setattr(instance, self.name, value)


class Global(Attribute):
    """Of a module. It is looked up at each use, as the CPU backend replaces some."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.owner, self.name)(*args, **kwargs)


_FLEET = "distributed.fleet"
_PARALLEL = f"{_FLEET}.meta_parallel"

Parameter = require("base.framework", "EagerParamBase").EagerParamBase
BatchNorm = require("nn.layer.norm", "_BatchNormBase")._BatchNormBase
operators = require(
    "_C_ops", "empty cross_entropy_with_softmax linear conv2d layer_norm instance_norm batch_norm prelu rnn"
)
core = require(
    "base.core",
    "set_num_threads default_cpu_generator host_memory_stat_current_value host_memory_stat_peak_value "
    "create_or_get_global_tcp_store",
)
core_library = require("base.libpaddle", "__file__").__file__

# Tensors
grad = Attribute("Tensor", "_grad_ivar")
copy_gradient_from = Attribute("Tensor", "_copy_gradient_from")
unset_fake_empty = Attribute("Tensor", "_unset_fake_empty")
has_memory = Attribute("Tensor", "_is_initialized")
clear_data = Attribute("Tensor", "_clear_data")
copy_to = Attribute("Tensor", "_copy_to")
flat_slice = Attribute("Tensor", "_slice")
share_tensor_to = Attribute("Tensor", "_share_underline_tensor_to")
register_backward_hook = Attribute("Tensor", "_register_backward_hook")
share_data_with = Attribute("base.core.DenseTensor", "_share_data_with")
set_dims = Attribute("base.core.DenseTensor", "_set_dims")
initializer = Attribute("base.framework.EagerParamBase", "_init_func")
same_place = Attribute("base.core.Place", "_equals")
amp_level = Attribute("base.core.AmpAttrs", "_amp_level")
amp_dtype = Attribute("base.core.AmpAttrs", "_amp_dtype")
current_place = Global("framework", "_current_expected_place")
dtype_name = Global("base.data_feeder", "convert_dtype")
amp_attributes = Global("base.core", "_get_amp_attrs")
amp_lists = Global("base.core", "_get_amp_op_list")

# Layers
own_parameters = Attribute("nn.Layer", "_parameters")
own_buffers = Attribute("nn.Layer", "_buffers")
pre_hooks = Attribute("nn.Layer", "_forward_pre_hooks")
post_hooks = Attribute("nn.Layer", "_forward_post_hooks")
own_sublayers = Attribute("nn.Layer", "_sub_layers")
unsaved_buffer_names = Attribute("nn.Layer", "_non_persistable_buffer_names_set")
running_mean = Attribute("nn.BatchNorm2D", "_mean")
running_variance = Attribute("nn.BatchNorm2D", "_variance")
norm_momentum = Attribute("nn.BatchNorm2D", "_momentum")
norm_epsilon = Attribute("nn.BatchNorm2D", "_epsilon")
use_global_stats = Attribute("nn.BatchNorm2D", "_use_global_stats")
data_format = Attribute("nn.BatchNorm2D", "_data_format")
data_layout = Attribute("nn.BatchNorm", "_data_layout")
activation = Attribute("nn.BatchNorm", "_act")
padding_id = Attribute("nn.Embedding", "_padding_idx")
is_sparse = Attribute("nn.Embedding", "_sparse")
max_norm = Attribute("nn.Embedding", "_max_norm")

# Optimizers
parameter_list = Attribute("optimizer.Optimizer", "_parameter_list")
param_groups = Attribute("optimizer.Optimizer", "_param_groups")
accumulators = Attribute("optimizer.Optimizer", "_accumulators")
create_accumulators = Attribute("optimizer.Optimizer", "_create_accumulators")
append_optimize_op = Attribute("optimizer.Optimizer", "_append_optimize_op")
apply_optimize = Attribute("optimizer.Optimizer", "_apply_optimize")
grad_clip = Attribute("optimizer.Optimizer", "_grad_clip")
lazy_mode = Attribute("optimizer.Adam", "_lazy_mode")
lr_ratio = Attribute("optimizer.AdamW", "_lr_ratio")
learning_rate = Attribute("optimizer.Optimizer", "_learning_rate")
inner_optimizer = Attribute(f"{_FLEET}.meta_optimizers.HybridParallelOptimizer", "_inner_opt")
inner_clip = Attribute(
    f"{_FLEET}.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer.HybridParallelClipGrad", "_clip"
)

# Fleet
fleet_groups = Attribute(f"{_FLEET}.Fleet", "_hcg")
fleet_topology = Attribute(f"{_FLEET}.Fleet", "_topology")
fleet_strategy = Attribute(f"{_FLEET}.Fleet", "_user_defined_strategy")
num_stages = Attribute(f"{_PARALLEL}.PipelineLayer", "_num_stages")
recompute_interval = Attribute(f"{_PARALLEL}.PipelineLayer", "_recompute_interval")
pipeline_loss = Attribute(f"{_PARALLEL}.PipelineLayer", "_loss_fn")
chunk_starts = Attribute(f"{_PARALLEL}.PipelineLayer", "_start_poss")
need_recompute = Attribute(f"{_PARALLEL}.PipelineLayer", "_need_recompute")
init_user_hooks = Attribute(f"{_PARALLEL}.PipelineParallel", "_init_user_hooks")
hybrid_groups = Global(f"{_FLEET}.base.topology", "_HYBRID_PARALLEL_GROUP")
mp_identity = Global(f"{_FLEET}.layers.mpu.mp_ops", "_c_identity")
mp_concat = Global(f"{_FLEET}.layers.mpu.mp_ops", "_c_concat")
mp_all_reduce = Global(f"{_FLEET}.layers.mpu.mp_ops", "_mp_allreduce")

# What our subclasses override or use.
require(
    "optimizer.AdamW",
    "_amsgrad _apply_decay_param_fun _beta1 _beta1_pow_acc_str _beta2 _beta2_pow_acc_str _create_param_lr _dtype "
    "_epsilon _get_accumulator_master _moment1_acc_str _moment2_acc_str _weight_decay",
)
require(f"{_PARALLEL}.PipelineLayer", "_construct_shared_comm")
require(
    f"{_PARALLEL}.PipelineParallelWithInterleave",
    "_backward_step _broadcast_final_loss _check_sanity _compute_loss _delay_scale_loss _dynamic_shape _forward_step "
    "_overlap_p2p_comm _p2p_helper _release_output _virtual_pp_rank",
)

# Its package varies by version.
_RECORDER = next(
    filter(_owner, (f"jit.{package}.parameter_recorder" for package in ("dy2static", "pir_dy2static"))), "jit"
)
_recorder = require(_RECORDER, "_global_parameter_recorder _global_inplace_map")


def forget_failed_trace() -> None:
    """Paddle keeps its records under the program's address, and a later program there would inherit dead weights."""
    for records in (_recorder._global_parameter_recorder, _recorder._global_inplace_map):
        records.__init__()


def set_values(tensor: paddle.Tensor, array: Any) -> None:
    """Give a tensor these values, on the current device. It need not have memory yet."""
    tensor.get_tensor().set(array, current_place())


def set_parameters(optimizer: Any, parameters: list[paddle.Tensor]) -> None:
    optimizer._parameter_list = optimizer._param_groups = parameters
