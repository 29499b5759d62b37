"""The kernels would read FP8's NaN as 480, so a tensor that holds one is refused."""

import pytest
import torch
from safetensors.torch import load_file

from draftwire.errors import StartupError
from tests.support.checkpoints import edit_json, edit_tensors, random_llama, save
from tests.support.engines import load

NAME = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_either_nan_code_is_refused(tmp_path, code):
    save(random_llama(), tmp_path, corpus=None)
    weights = load_file(tmp_path / "model.safetensors")
    fp8 = weights[NAME].to(torch.float8_e4m3fn)
    scale = {NAME.replace("weight", "weight_scale"): torch.ones(())}
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    edit_tensors(tmp_path, {NAME: fp8} | scale)
    load(str(tmp_path))
    fp8.view(torch.uint8)[3, 5] = code
    edit_tensors(tmp_path, {NAME: fp8})
    with pytest.raises(StartupError, match=f"{NAME}.* NaN"):
        load(str(tmp_path))
