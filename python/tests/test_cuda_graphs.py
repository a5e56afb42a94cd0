"""A CUDA graph or a queued call never reads a weight that has gone, and follows one that was loaded anew."""

import copy
import gc

import pytest
import torch
from test_modules import network
from tiny_models import TOKENS, logits, patched, tiny

import skinnygemm as sg

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(params=[None, "int4-g32", "fp8"])
def format(request):
    torch.compiler.reset()
    with torch.no_grad():
        yield request.param


def on_gpu(format):
    return network(format, "cuda", torch.bfloat16)


def inputs(m=4, k=64):
    return torch.randn(m, k, device="cuda", dtype=torch.bfloat16)


def spoil_free_memory():
    """Whatever has been freed is filled with NaN, and then given back to the driver."""
    gc.collect()
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in [512, 2048, 8192] * 200]
    del blocks
    torch.cuda.empty_cache()


def captured(function, x):
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x)
    return lambda: graph.replay() or y


def test_a_manual_graph_follows_the_input_and_a_loaded_state(format):
    model, other, x = on_gpu(format), on_gpu(format), inputs()
    replay = captured(model, x)
    for source in (model, other):
        model.load_state_dict(source.state_dict())
        spoil_free_memory()
        x.normal_()
        assert torch.equal(replay(), source(x))


def test_a_manual_graph_gives_nan_once_a_weight_has_had_to_move():
    model, x = on_gpu("int4-g32").requires_grad_(False), inputs()
    replay, other = captured(model, x), on_gpu("int8")
    model.load_state_dict(other.state_dict())
    spoil_free_memory()
    assert replay().isnan().all() and torch.equal(model(x), other(x))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_manual_graph_of_a_block_follows_a_loaded_state(format, fuse):
    model, other = (patched(tiny(device="cuda").bfloat16(), format, fuse=fuse).model.layers[0].mlp for _ in range(2))
    replay = captured(model, x := inputs())
    model.load_state_dict(other.state_dict())
    spoil_free_memory()
    assert torch.equal(replay(), other(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, format: model.load_state_dict(on_gpu(format).state_dict()),
        lambda model, format: model.load_state_dict(on_gpu(format).state_dict(), assign=True),
        lambda model, format: model.load_state_dict(on_gpu(format and "int8").state_dict()),
        lambda model, _: model.cpu() and spoil_free_memory() or model.cuda(),  # noqa: RUF021
        lambda model, _: model[0].weight.add_(1),
    ],
    ids=["load", "assign", "another format", "there and back", "write"],
)
@pytest.mark.filterwarnings("ignore::skinnygemm.PerformanceWarning")
def test_the_compilers_graphs_give_the_eager_result(format, change):
    model = on_gpu(format)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(2):
        for x in (inputs() for _ in range(4)):
            assert torch.equal(compiled(x), model(x))
        change(model, format)
        spoil_free_memory()


def test_a_second_model_is_compiled_after_the_first_has_gone(format):
    for _ in range(3):
        model = on_gpu(format)
        compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
        for x in (inputs() for _ in range(4)):
            assert torch.equal(compiled(x), model(x))
        del model, compiled
        spoil_free_memory()


@pytest.mark.parametrize("fuse", [False, True])
def test_a_static_cache_generates_with_the_new_weights(fuse):
    torch.compiler.reset()
    model, other = (patched(tiny(device="cuda"), fuse=fuse) for _ in range(2))

    def generate(it, **more):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return torch.stack(it.generate(TOKENS.cuda(), min_new_tokens=6, max_new_tokens=6, **options, **more).logits)

    for source in (copy.deepcopy(model), other):
        model.load_state_dict(source.state_dict())
        spoil_free_memory()
        torch.testing.assert_close(
            generate(model, cache_implementation="static"), generate(source), rtol=1e-3, atol=1e-3
        )
    assert hasattr(model, "_compiled_call") and logits(model).isfinite().all()


def test_a_weight_that_is_dropped_stays_until_another_stream_has_read_it():
    layer, x = sg.torch.Linear(sg.quantize(torch.randn(2048, 2048), "int4")).cuda(), inputs(4, 2048)
    expected, size, stream = layer(x), layer.weight.nbytes, torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        y = layer(x)
    del layer
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for _ in range(20)]
    assert not stream.query(), f"the call must still be queued, behind {len(blocks)} new tensors"
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def test_a_call_right_after_a_write_reads_the_new_weight():
    layers = [sg.torch.Linear(sg.quantize(torch.randn(4096, 4096), "int4")).cuda() for _ in range(2)]
    layer, x = copy.deepcopy(layers[0]), inputs(1, 4096)
    expected, results = [it(x) for it in layers], []
    for i in range(200):
        layer.weight.copy_(layers[i % 2].weight)
        results.append(layer(x))
    assert all(torch.equal(y, expected[i % 2]) for i, y in enumerate(results))
