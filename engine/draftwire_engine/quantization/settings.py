"""The keys of a `quantization_config` that no format's reader asks for."""

from typing import Any

from draftwire_engine.unsupported import warn_of_unknown

# These change what a layer computes, and may come with no tensor that would show it.
_UNSUPPORTED = ("rotation", "adapter", "transform_config", "moe_sparsity_config")
_READ = """
    quant_method bits w_bit group_size q_group_size sym zero_point desc_act static_groups dynamic
    lm_head format checkpoint_format version is_marlin_format pack_dtype backend fmt scale_fmt
    weight_block_size weight_scale_semantics expert_dtype modules_to_not_convert ignored_layers
    config_groups ignore sparsity_config quant_algo quantized_layers exclude_modules
"""
# These settings can be ignored, since the stored tensors show the same.
_SHOWN = """
    method modules_to_convert modules_in_block_to_quantize block_name_to_quantize extra_config
    weight_scale_method weight_per_tensor has_zero_point pre_quant_scale quantization_status
"""
# These settings choose kernels, or quantize activations and KV, which we do not.
_RUNTIME = """
    activation_scheme activation_scale_ub act_per_tensor kv_cache_scheme kv_cache_quant_algo
    dequantize use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse
"""
# These settings only record how the weights were calibrated.
_HISTORY = """
    meta producer dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs
    damp_percent damp_auto_increment true_sequential act_group_aware model_name_or_path
    model_file_base_name module_name_preceding_first_block global_compression_ratio
"""
_KNOWN = {*_UNSUPPORTED, *(_READ + _SHOWN + _RUNTIME + _HISTORY).split()}


def check_other_settings(config: dict[str, Any]) -> None:
    for name in filter(config.get, _UNSUPPORTED):
        raise ValueError(f"its quantization uses {name}, which draftwire does not support")
    warn_of_unknown("the model's quantization config", config, _KNOWN)
