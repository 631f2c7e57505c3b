"""Where the names of TF 1.15 and of its Keras are now, and which are gone. This imports no TensorFlow.

`tfgrad2.tf1` is built from `MOVED`. Its errors and `tfgrad2 check --tf1` both come from `why_missing`.
A name that neither table mentions is where it was, in `tensorflow.compat.v1` or under `tensorflow.python`.
"""

from __future__ import annotations

#: Stands for the package with the source of Keras 2, whose name depends on the TensorFlow release.
KERAS_SOURCE = "keras_source"


def _each(parent: str, names: str, value: str) -> dict[str, str]:
    """An entry for each of the names under `parent`. In `value`, {} is the name."""
    return {f"{parent}.{name}": value.format(name) for name in names.split()}


def _keras_modules(root: str) -> dict[str, str]:
    """The modules that Keras had up to 2.3, which programs import from."""
    layers, source = "tensorflow.keras.layers", KERAS_SOURCE
    engine = f"{layers} tensorflow.keras.models {source}.engine"
    return {
        root: f"tensorflow.keras {source}",
        **_each(
            f"{root}.layers",
            "advanced_activations convolutional convolutional_recurrent core cudnn_recurrent embeddings "
            "local merge noise normalization pooling recurrent wrappers",
            layers,
        ),
        f"{root}.engine": engine,
        **_each(f"{root}.engine", "network topology", engine),
        **_each(f"{root}.utils", "data_utils generic_utils layer_utils np_utils vis_utils", _KERAS_UTILS),
        f"{root}.backend.tensorflow_backend": f"tensorflow.keras.backend {source}.backend",
        f"{root}.objectives": "tensorflow.keras.losses",
    }


_KERAS_UTILS = f"tensorflow.keras.utils {KERAS_SOURCE}.utils.{{}}"
_CONTRIB = "tensorflow.contrib"

#: An old name, and what it is now. A module may be made of several, which are searched in order.
#: On the right, `tensorflow` is `tensorflow.compat.v1` with Keras 2.
MOVED = {
    **_keras_modules("keras"),
    **_keras_modules("tensorflow.python.keras"),
    "keras.backend.tf": "tensorflow",
    "tensorflow.compat.v1": "tensorflow",
    **_each(_CONTRIB, "slim slim.python.slim layers framework", "tf_slim"),
    **_each(f"{_CONTRIB}.slim", "nets python.slim.nets", "tf_slim.nets"),
    **_each(_CONTRIB, "losses metrics", "tf_slim.{}"),
    f"{_CONTRIB}.losses.python.losses": "tf_slim.losses",
    f"{_CONTRIB}.layers.python.layers": "tf_slim.layers",
    f"{_CONTRIB}.framework.python.ops": "tf_slim",
    f"{_CONTRIB}.framework.python.ops.variables": "tf_slim.ops.variables",
    f"{_CONTRIB}.framework.nest": "tensorflow.python.util.nest",
    **_each(
        f"{_CONTRIB}.framework",
        "TensorSpec argsort assert_same_float_dtype assert_scalar convert_to_tensor_or_sparse_tensor "
        "is_tensor sort",
        "tensorflow.{}",
    ),
    **_each(
        f"{_CONTRIB}.framework",
        "init_from_checkpoint list_variables load_checkpoint load_variable",
        "tensorflow.train.{}",
    ),
    **_each(
        f"{_CONTRIB}.framework",
        "deprecated deprecated_arg_values deprecated_args",
        "tensorflow.python.util.deprecation.{}",
    ),
    **_each(
        f"{_CONTRIB}.framework",
        "smart_case smart_cond smart_constant_value",
        "tensorflow.python.framework.smart_cond.{}",
    ),
    f"{_CONTRIB}.framework.get_name_scope": "tensorflow.python.framework.ops.get_name_scope",
    **_each(
        f"{_CONTRIB}.rnn",
        "BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell LSTMStateTuple "
        "MultiRNNCell RNNCell ResidualWrapper",
        "tensorflow.nn.rnn_cell.{}",
    ),
    **_each(
        f"{_CONTRIB}.rnn", "static_bidirectional_rnn static_rnn static_state_saving_rnn", "tensorflow.nn.{}"
    ),
    f"{_CONTRIB}.data": "tensorflow.data.experimental",
}

_FEATURE_COLUMNS = (
    "SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY bucketized_column check_feature_columns "
    "create_feature_spec_for_parsing crossed_column embedding_column feature_column "
    "infer_real_valued_columns input_from_feature_columns joint_weighted_sum_from_feature_columns "
    "make_place_holder_tensors_for_base_features multi_class_target one_hot_column "
    "parse_feature_columns_from_examples parse_feature_columns_from_sequence_examples real_valued_column "
    "regression_target scattered_embedding_column sequence_input_from_feature_columns "
    "shared_embedding_columns sparse_column_with_hash_bucket sparse_column_with_integerized_feature "
    "sparse_column_with_keys sparse_column_with_vocabulary_file transform_features weighted_sparse_column "
    "weighted_sum_from_feature_columns"
)


def _not_in_slim(module: str) -> dict[str, str]:
    return {
        **_each(module, _FEATURE_COLUMNS, "tf.feature_column"),
        **_each(module, "bow_encoder embed_sequence embedding_lookup_unique", "tf.nn.embedding_lookup"),
        **_each(module, "safe_embedding_lookup_sparse", "tf.nn.{}"),
    }


def _not_in_keras(root: str) -> dict[str, str]:
    return {
        f"{root}.utils.multi_gpu_model": "tf.distribute.MirroredStrategy",
        f"{root}.utils.training_utils": "tf.distribute.MirroredStrategy",
        f"{root}.utils.HDF5Matrix": "h5py",
        f"{root}.utils.convert_all_kernels_in_model": "",
        f"{root}.wrappers": "the package scikeras",
        f"{root}.legacy": "",
        f"{root}.backend.image_dim_ordering": "keras.backend.image_data_format",
        f"{root}.backend.set_image_dim_ordering": "keras.backend.set_image_data_format",
        f"{root}.mixed_precision.experimental": "tf.compat.v2.keras.mixed_precision",
        **_each(f"{root}.experimental", "export_saved_model load_from_saved_model", "tf.saved_model"),
        **_each(f"{root}.experimental", "LinearCosineDecay NoisyLinearCosineDecay PeepholeLSTMCell", ""),
    }


#: A name that the newest TensorFlow lacks, and its successor, if it has one. A longer name in `MOVED` wins.
GONE = {
    "tensorflow.estimator": "Keras, or a training loop",
    "tensorflow.python.estimator": "Keras, or a training loop",
    "tensorflow.examples": "tf.keras.datasets",
    "tensorflow.pywrap_tensorflow": "tf.train.load_checkpoint, for reading checkpoints",
    "tensorflow.config.experimental_list_devices": "tf.config.list_logical_devices",
    **_each(
        "tensorflow.data.experimental",
        "CheckpointInputPipelineHook MapVectorizationOptions StatsAggregator StatsOptions "
        "bytes_produced_stats latency_stats",
        "",
    ),
    **_not_in_keras("keras"),
    **_not_in_keras("tensorflow.keras"),
    **_not_in_keras("tensorflow.python.keras"),
    _CONTRIB: "",
    **_not_in_slim(f"{_CONTRIB}.layers"),
    **_not_in_slim(f"{_CONTRIB}.slim"),
    **_each(
        f"{_CONTRIB}.framework",
        "BoundedTensorSpec RecordInput assert_scalar_int convolutional_delta_orthogonal "
        "convolutional_orthogonal_1d convolutional_orthogonal_2d convolutional_orthogonal_3d fuse_op "
        "get_graph_from_inputs get_placeholders load_and_remap_matrix_initializer "
        "load_embedding_initializer load_linear_multiclass_bias_initializer load_variable_slot_initializer "
        "prepend_name_scope python.framework remove_squeezable_dimensions strip_name_scope zero_initializer",
        "",
    ),
    **_each(f"{_CONTRIB}.framework", "with_same_shape with_shape", "tf.ensure_shape"),
    f"{_CONTRIB}.metrics.confusion_matrix": "tf.confusion_matrix",
    **_each(f"{_CONTRIB}.metrics", "set_difference set_intersection set_size set_union", "tf.sets.{}"),
    f"{_CONTRIB}.framework.py_func": "tfgrad2.compat.py_func",
    f"{_CONTRIB}.framework.reduce_sum_n": "tf.add_n",
    **_each(f"{_CONTRIB}.rnn", "LSTMBlockCell LSTMBlockFusedCell", "tf.nn.rnn_cell.LSTMCell"),
    **_each(f"{_CONTRIB}.rnn", "GRUBlockCell GRUBlockCellV2", "tf.nn.rnn_cell.GRUCell"),
    **_each(f"{_CONTRIB}.rnn", "ConvLSTMCell Conv2DLSTMCell", "tf.keras.layers.ConvLSTM2D"),
    f"{_CONTRIB}.rnn.stack_bidirectional_dynamic_rnn": "tf.nn.bidirectional_dynamic_rnn, once for each layer",
    f"{_CONTRIB}.data.batch_and_drop_remainder": "Dataset.batch(drop_remainder=True)",
    f"{_CONTRIB}.data.padded_batch_and_drop_remainder": "Dataset.padded_batch(drop_remainder=True)",
    f"{_CONTRIB}.data.read_batch_features": "tf.data.experimental.make_batched_features_dataset",
    f"{_CONTRIB}.data.reduce_dataset": "Dataset.reduce",
    f"{_CONTRIB}.data.sliding_window_batch": "Dataset.window",
    f"{_CONTRIB}.data.sloppy_interleave": "Dataset.interleave(deterministic=False)",
    **_each(f"{_CONTRIB}.data", "CheckpointInputPipelineHook LMDBDataset assert_element_shape python", ""),
    **_each(_CONTRIB, "autograph keras lookup saved_model signal summary tpu", "tf.{}"),
    **_each(_CONTRIB, "distribute cluster_resolver", "tf.distribute"),
    **_each(_CONTRIB, "bayesflow distributions", "the package tensorflow-probability"),
    **_each(_CONTRIB, "model_pruning quantize", "the package tensorflow-model-optimization"),
    **_each(_CONTRIB, "estimator learn", "Keras, or a training loop"),
    f"{_CONTRIB}.learn.datasets": "tf.keras.datasets",
    f"{_CONTRIB}.learn.python.learn.datasets": "tf.keras.datasets",
    f"{_CONTRIB}.checkpoint": "tf.train.Checkpoint",
    f"{_CONTRIB}.cudnn_rnn": "tf.keras.layers.LSTM or GRU",
    f"{_CONTRIB}.eager": "tf.enable_eager_execution and tf.GradientTape",
    f"{_CONTRIB}.gan": "the package tensorflow-gan",
    f"{_CONTRIB}.image": "tf.image, or tf.raw_ops.ImageProjectiveTransformV3",
    f"{_CONTRIB}.integrate": "tensorflow_probability.math.ode",
    f"{_CONTRIB}.opt": "tf.train or tf.keras.optimizers",
    f"{_CONTRIB}.stateless": "tf.random.stateless_uniform and its like",
    f"{_CONTRIB}.tensorboard": "tensorboard.plugins",
    f"{_CONTRIB}.training": "tf_slim.training",
    f"{_CONTRIB}.training.HParams": "types.SimpleNamespace",
    **_each(f"{_CONTRIB}.util", "make_ndarray make_tensor_proto", "tf.{}"),
    f"{_CONTRIB}.util.constant_value": "tf.get_static_value",
}


def prefixes(dotted: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    parts = dotted.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


#: The moved names, and the modules on the way to them.
HOLD_MOVED_NAMES = {prefix for name in MOVED for prefix in prefixes(name)}
#: The modules that differ from today's, by a name that has moved or gone.
CHANGED_MODULES = {prefix for name in (*MOVED, *GONE) for prefix in prefixes(name)[:-1]}


def why_missing(dotted: str) -> str | None:
    """A sentence on a TF1 name that `tfgrad2.tf1` lacks on the newest TensorFlow, or None if it is not gone.

    Args:
        dotted: A name that starts with `tensorflow` or `keras`. It may go on past the part that is gone.
    """
    dotted = dotted.replace("tensorflow.compat.v1.", "tensorflow.", 1)
    if dotted in HOLD_MOVED_NAMES:
        return None
    names = prefixes(dotted)
    known = next((name for name in reversed(names) if name in MOVED or name in GONE), None)
    if known not in GONE:
        return None
    lost = next(name for name in names[names.index(known) :] if name not in HOLD_MOVED_NAMES)
    sentence = f"{lost.replace('tensorflow.', 'tf.', 1)} is gone from TensorFlow, and tfgrad2.tf1 lacks it."
    return f"{sentence} Use {GONE[known]}." if GONE[known] else f"{sentence} It has no direct successor."
