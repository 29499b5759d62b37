"""Where the tensors of a gated delta net are, in the files of Qwen3.5 and Qwen3-Next."""

import torch
from torch import Tensor

from draftwire_engine.checkpoint.gguf.architectures import Fields
from draftwire_engine.checkpoint.gguf.source import Source, log_of_negated


def delta_net_sources(fields: Fields, *, is_tiled: bool) -> dict[str, list[Source]]:
    """Maps each of Qwen3.5's tensor names to the places where converters have put it.

    If `is_tiled`, the file has the first value head of every key head, then the second, and so on.
    """
    key_heads, heads = fields["linear_num_key_heads"], fields["linear_num_value_heads"]
    key_width = key_heads * fields["linear_key_head_dim"]

    def ordered(width: int) -> Tensor:
        stored = torch.arange(heads * width)
        return stored.view(-1, key_heads, width).transpose(0, 1).flatten() if is_tiled else stored

    def grouped(*widths: int) -> list[Tensor]:
        """Qwen3-Next keeps together all that belongs to one key head."""
        groups = torch.arange(sum(widths)).view(key_heads, -1)
        return [each.flatten() for each in groups.split([x // key_heads for x in widths], dim=1)]

    by_head, values = ordered(1), ordered(fields["linear_value_head_dim"])
    channels = torch.cat([torch.arange(2 * key_width), 2 * key_width + values])
    *qkv, z = grouped(key_width, key_width, len(values), len(values))
    b, a = grouped(heads, heads)
    return {
        "linear_attn.in_proj_qkv.weight": [
            Source("attn_qkv.weight", channels),
            Source("attn_qkv_gate.weight", channels),
            Source("ssm_in.weight", torch.cat(qkv)),
        ],
        "linear_attn.in_proj_z.weight": [
            Source("attn_gate.weight", values),
            Source("attn_qkv_gate.weight", len(channels) + values),
            Source("ssm_in.weight", z),
        ],
        "linear_attn.in_proj_b.weight": [
            Source("ssm_beta.weight", by_head),
            Source("ssm_beta_alpha.weight", by_head),
            Source("ssm_ba.weight", b),
        ],
        "linear_attn.in_proj_a.weight": [
            Source("ssm_alpha.weight", by_head),
            Source("ssm_beta_alpha.weight", heads + by_head),
            Source("ssm_ba.weight", a),
        ],
        "linear_attn.out_proj.weight": [Source("ssm_out.weight", inputs=values)],
        "linear_attn.conv1d.weight": [Source("ssm_conv1d.weight", channels)],
        "linear_attn.A_log": [Source("ssm_a", by_head, restore=log_of_negated)],
        "linear_attn.dt_bias": [Source("ssm_dt.bias", by_head)],
        "linear_attn.norm.weight": [Source("ssm_norm.weight")],
    }
