"""Small quantized checkpoints. Each writer returns the weights that its files stand for."""

from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.checkpoints import edit_json, edit_tensors


def projections(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    return {name: each for name, each in tensors.items() if name.endswith("_proj.weight")}


def write_compressed_tensors(folder, model, groups, ignore=("lm_head",)):
    """compressed-tensors quantizes, packs and unpacks. Only the observer is ours."""
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(model, config)
    modules = {name: x for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    for module in modules.values():
        _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: each.contiguous() for name, each in model.state_dict().items()}
    save_file(tensors, Path(folder, "model.safetensors"))
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def _observe(module):
    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    low, high, whole = blocks.amin((1, 3)), blocks.amax((1, 3)), None
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scale, zero_point = calculate_qparams(low, high, args, whole)
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero_point.view_as(module.weight_zero_point))


def write_fp8(folder, weights, **settings):
    """By transformers' quantizer."""
    config = FineGrainedFP8Config(**settings)
    quantizer, expected, tensors = SimpleNamespace(quantization_config=config), {}, {}
    for name, weight in weights.items():
        tensors |= (own := Fp8Quantize(quantizer).convert({name: weight}))
        expected[name] = Fp8Dequantize(quantizer)._dequantize_one(*own.values(), torch.float32)
    edit_tensors(folder, tensors)
    edit_json(Path(folder, "config.json"), quantization_config=config.to_dict())
    return expected


def pack_words(codes, bits):
    """Each run along the last dimension becomes an int32, low bits first."""
    return (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def awq_tensors(codes, zeros, scales):
    """From [inputs or groups, outputs]. AutoAWQ 0.2.9 writes the same bytes."""

    def packed(values):
        shuffled = values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack_words(shuffled.flatten(1), 4)

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales}


def gptq_tensors(codes, zeros, scales, group_of, bits, is_v1):
    """AutoGPTQ 0.7.1 writes the same bytes in v1, except that it garbles a zero point of zero."""
    ones = pack_words(torch.ones_like(zeros), bits)
    return {
        "qweight": pack_words(codes.T, bits).T.contiguous(),
        "qzeros": pack_words(zeros, bits) - ones * is_v1,
        "scales": scales,
        "g_idx": group_of.int(),
    }


def write_integers(folder, **config):
    """Random codes, as AWQ or GPTQ."""
    torch.manual_seed(0)
    bits, expected, tensors = config["bits"], {}, {}
    for name, weight in projections(folder).items():
        outputs, inputs = weight.shape
        places = torch.randperm(inputs) if config.get("desc_act") else torch.arange(inputs)
        group_of = places // (config["group_size"] % (inputs + 1))
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(2**bits, (int(group_of.max()) + 1, outputs))
        if config.get("sym"):
            zeros.fill_(2 ** (bits - 1))
        scales = (torch.rand(zeros.shape) / 2 ** (bits + 1)).half()
        expected[name] = ((codes - zeros[group_of]) * scales[group_of].float()).T
        if config["quant_method"] == "awq":
            own = awq_tensors(codes, zeros, scales)
        else:
            own = gptq_tensors(codes, zeros, scales, group_of, bits, "format" not in config)
            own["bias"] = torch.zeros(outputs).half()  # As early versions did.
        tensors |= {name: None} | {name.replace("weight", key): x for key, x in own.items()}
    edit_tensors(folder, tensors)
    edit_json(Path(folder, "config.json"), quantization_config=config)
    return expected
