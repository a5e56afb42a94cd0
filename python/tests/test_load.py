import json
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from checkpoints import FIXTURES, copied, gptq_layer, gptq_settings, values, words, write
from safetensors.torch import load_file, save_file

import skinnygemm as sg


def row_sums(folder, x=None):
    weight = sg.load(folder)["a"]
    return sg.linear(np.ones(weight.shape[1], "f4") if x is None else x, weight).tolist()


def test_a_checkpoint_is_a_lazy_mapping():
    checkpoint = sg.load(FIXTURES / "mxfp4")
    names = [f"mlp.experts.gate_up_proj.{i}" for i in range(3)]
    assert list(checkpoint) == names and len(checkpoint) == 3 and names[0] in checkpoint and 0 not in checkpoint
    assert checkpoint.shape(names[1]) == checkpoint[names[1]].shape == (10, 64)
    assert checkpoint[names[1]].format == sg.Format("mxfp4")
    assert checkpoint.bias(names[2]).dtype == ml_dtypes.bfloat16 and checkpoint.get("other") is None
    with pytest.raises(sg.UnknownLayerError, match=r"no layer 'gate_up_proj\.1'.*experts\.gate_up_proj\.1"):
        checkpoint["gate_up_proj.1"]
    with pytest.raises(sg.ArgumentTypeError, match="a path or a hub id"):
        sg.load(3)


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def test_a_layer_is_the_same_on_every_device(folder, device):
    checkpoint = sg.load(min(folder.glob("model.*")))
    for name, weight in checkpoint.items():
        assert checkpoint.weight(name, device).to_bytes() == weight.to(device).to_bytes() == weight.to_bytes()


@pytest.mark.parametrize(("version", "zeros"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_version_1_of_gptq_stores_zero_points_less_one(tmp_path, version, zeros):
    assert row_sums(write(tmp_path, gptq_layer(zeros), gptq_settings(checkpoint_format=version))) == [0] * 8
    assert not sg.load(tmp_path)["a"].format.asymmetric


def test_a_zero_point_of_0_is_read_as_its_producer_wrote_it(tmp_path):
    settings = gptq_settings(meta={"quantizer": ["gptqmodel:2.2.0"]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert row_sums(write(tmp_path, gptq_layer(0x7777776F), settings)) == [1024] + [0] * 7
        assert row_sums(write(tmp_path, gptq_layer(0x77777770), gptq_settings())) == [896] + [0] * 7
    with pytest.warns(sg.CheckpointWarning, match="a.qzeros.*names no producer"):
        assert row_sums(write(tmp_path, gptq_layer(0x7777777F), gptq_settings())) == [1024] + [0] * 7
    with pytest.warns(sg.CheckpointWarning, match="checkpoint_format may be wrong"):
        row_sums(write(tmp_path, gptq_layer(0x88888888), gptq_settings(sym=True)))


def test_awq_has_no_minus_one_and_an_order_of_its_own(tmp_path):
    layer = gptq_layer(0x88888880) | {"a.qweight": words(0x88888888, 128, 1)}
    assert row_sums(write(tmp_path, layer, gptq_settings(quant_method="awq"))) == [1024] + [0] * 7
    layer = gptq_layer(0) | {"a.qweight": words(0x75316420, 128, 1)}
    assert row_sums(write(tmp_path, layer)) == [128 * column for column in range(8)]


def test_act_order_is_honoured(tmp_path):
    layer = gptq_layer(0x77777777, 256, 0x99999999, 2) | {"a.g_idx": np.arange(256, dtype="i4") % 2}
    layer["a.scales"][1] = 2
    assert row_sums(write(tmp_path, layer, gptq_settings(desc_act=True)), np.eye(256, dtype="f4")[1]) == [2] * 8


def test_older_compressed_tensors_have_an_index(tmp_path):
    layer = {"weight_packed": words(0x99999999, 1, 4), "weight_scale": np.float16([[1, 2]]), "weight_shape": [1, 32]}
    settings = {"config_groups": {"all": {"weights": {"num_bits": 4, "group_size": 16}}}, "format": "pack-quantized"}
    for index, expected in [(np.arange(32) % 2, [1, 2] * 16), (np.full(32, -1), [1] * 16 + [2] * 16)]:
        tensors = {f"a.{key}": it for key, it in (layer | {"weight_g_idx": index.astype("i4")}).items()}
        assert values(sg.load(write(tmp_path, tensors, settings))) == {"a": [expected]}


def test_a_global_scale_divides_in_one_dialect_and_multiplies_in_the_other(tmp_path):
    codes, scale = np.full((1, 8), 0x22, "u1"), torch.ones(1, 1).to(torch.float8_e4m3fn)
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    layer = {"a.weight_packed": codes, "a.weight_scale": scale, "a.weight_global_scale": [4.0]}
    assert row_sums(write(tmp_path, layer, settings)) == [4]
    layer = {"a.weight": codes, "a.weight_scale": scale, "a.weight_scale_2": 4.0}
    assert row_sums(write(tmp_path, layer, {"quant_method": "modelopt", "quant_algo": "NVFP4"})) == [64]


def test_fp8_blocks_take_their_size_from_the_config(tmp_path):
    layer = {"a.weight": torch.ones(130, 200).to(torch.float8_e4m3fn), "a.weight_scale_inv": [[1.0, 2], [4, 8]]}
    sums = row_sums(write(tmp_path, layer, {"quant_method": "fp8", "weight_block_size": [128, 128]}))
    assert sums == [128 + 2 * 72] * 128 + [4 * 128 + 8 * 72] * 2


@pytest.mark.parametrize("transposed", [False, True])
def test_a_dense_stack_gives_a_weight_for_each_expert(tmp_path, transposed):
    stacks = {"experts.gate_up_proj": torch.randn(2, 8, 4), "experts.down_proj": torch.randn(2, 4, 4)}
    write(tmp_path, {name: stack.mT if transposed else stack for name, stack in stacks.items()})
    assert values(sg.load(tmp_path)) == {f"{name}.{i}": it[i].tolist() for name, it in stacks.items() for i in (0, 1)}


def test_a_layer_may_be_spread_over_shards_that_are_links(tmp_path):
    source, blobs, snapshot = copied("awq", tmp_path), tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        save_file({name: tensor}, blobs / name)
    (blobs / "index").write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in tensors}}))
    (source / "config.json").rename(blobs / "config")
    links = {f"{name}.safetensors": name for name in tensors}
    for link, blob in (links | {"model.safetensors.index.json": "index", "config.json": "config"}).items():
        (snapshot / link).symlink_to(f"../../blobs/{blob}")
    assert values(sg.load(snapshot)) == values(sg.load(FIXTURES / "awq"))


def test_onnx_data_may_be_a_link_as_in_the_cache_of_the_hub(tmp_path):
    blobs, snapshot = copied("onnx-external", tmp_path), tmp_path / "snapshot"
    snapshot.mkdir()
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(path)
    assert values(sg.load(snapshot)) == values(sg.load(blobs))


def shouted(value):
    if isinstance(value, dict):
        return {key.upper(): shouted(it) for key, it in value.items()} | {"unknown é": [None]}
    return value.upper() if isinstance(value, str) else value


@pytest.mark.parametrize("name", ["awq", "gptq-v2", "compressed-integers", "fp8-blocks", "modelopt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    folder = copied(name, tmp_path)
    expected, path = values(sg.load(folder)), next(folder.glob("*.json"))
    text = json.dumps(shouted(json.loads(path.read_text())), indent="\t", ensure_ascii=False)
    path.unlink()
    path.with_name(path.name.title()).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    with pytest.warns(sg.CheckpointWarning, match='the key "unknown ." is unknown'):
        assert values(sg.load(folder)) == expected


def test_a_separate_file_completes_the_config(tmp_path):
    write(tmp_path, gptq_layer(0x88888888), gptq_settings())
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2", "bits": "4"}')
    assert row_sums(tmp_path) == [0] * 8
    (tmp_path / "quantize_config.json").unlink()
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128, "version": "GEMM"}')
    assert row_sums(write(tmp_path, gptq_layer(0x77777777) | {"a.qweight": words(0x88888888, 128, 1)})) == [128] * 8


MEASURE = """
import re, sys
import skinnygemm as sg
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
checkpoint = sg.load(sys.argv[1])
before = kilobytes("VmRSS")
weights = list(checkpoint.values())
print((kilobytes("VmHWM") - before) * 1024, sum(weight.nbytes for weight in weights))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_needs_the_packed_model_and_at_most_two_layers_more(tmp_path, monkeypatch):
    monkeypatch.setenv("SKINNYGEMM_THREADS", "2")
    layer = {"qweight": words(0x12345678, 512, 8192), "qzeros": words(1, 32, 1024), "scales": np.ones((32, 8192), "f2")}
    write(tmp_path, {f"{i}.{key}": it for i in range(6) for key, it in layer.items()}, gptq_settings())
    peak, packed = map(int, subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path]).split())
    assert packed <= 1.15 * (tmp_path / "model.safetensors").stat().st_size
    assert packed <= peak <= packed + 2 * packed / 6


@pytest.mark.parametrize(
    ("format", "bits"),
    {"q4_0": 4.5, "q4_1": 5, "q5_0": 5.5, "q5_1": 6, "q8_0": 8.5, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625}.items(),
)
def test_a_weight_takes_little_more_than_its_blocks_in_gguf(format, bits):
    assert sg.quantize(torch.randn(128, 1024), format).nbytes <= 1.15 * 128 * 1024 * bits / 8
