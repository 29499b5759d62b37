"""Where the tensors of Granite 4 and Nemotron-H are, in their GGUFs."""

from draftwire_engine.checkpoint.gguf.source import Source, log_of_negated

_MAMBA = {
    "in_proj.weight": Source("ssm_in.weight"),
    "out_proj.weight": Source("ssm_out.weight"),
    "conv1d.weight": Source("ssm_conv1d.weight"),
    "conv1d.bias": Source("ssm_conv1d.bias"),
    "dt_bias": Source("ssm_dt.bias"),
    "A_log": Source("ssm_a", restore=log_of_negated),
    "D": Source("ssm_d"),
    "norm.weight": Source("ssm_norm.weight"),
}
_MODULES = {
    "norm": ["attn_norm"],
    "mixer.o_proj": ["attn_output"],
    "mixer.up_proj": ["ffn_up"],
    "mixer.down_proj": ["ffn_down"],
    "mixer.gate": ["ffn_gate_inp"],
    "mixer.shared_experts.up_proj": ["ffn_up_shexp"],
    "mixer.shared_experts.down_proj": ["ffn_down_shexp"],
    "mixer.fc1_latent_proj": ["ffn_latent_down"],
    "mixer.fc2_latent_proj": ["ffn_latent_up"],
    # Without experts, Granite's shared MLP is stored as a plain one.
    "shared_mlp.gate_proj": ["ffn_gate_shexp", "ffn_gate"],
    "shared_mlp.up_proj": ["ffn_up_shexp", "ffn_up"],
    "shared_mlp.output_linear": ["ffn_down_shexp", "ffn_down"],
}

# It maps a tensor's name within its layer to the places where the converter may have put it.
MAMBA_SOURCES = {
    **{f"{x}.{name}": [source] for x in ("mamba", "mixer") for name, source in _MAMBA.items()},
    **{f"{name}.weight": [Source(f"{x}.weight") for x in each] for name, each in _MODULES.items()},
    "mixer.gate.e_score_correction_bias": [Source("exp_probs_b.bias")],
}
