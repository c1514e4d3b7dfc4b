"""Libraries that rewrite a model's modules, on our layers and on their plain twins."""

import sys

import pytest
import torch
from cases import TOLERANCE, assert_close, each, on
from module_cases import LAYERS, LINEARS, WITH_LINEARS, Twins, paths
from torch import distributed, nn


def import_peft():
    """In a checkout, Transformers would take our `kernels/` for Hugging Face's package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return pytest.importorskip("peft")


def with_lora(name, backend, **options):
    peft = import_peft()
    twins = Twins(name, backend, torch_linears=True)
    targets = paths(twins.ours, [nn.Linear])
    config = {"r": 2, "lora_alpha": 3, "target_modules": targets, **options}
    twins.edit(lambda model: peft.get_peft_model(model, peft.LoraConfig(**config)))
    return twins


@on("cpu")
@each(WITH_LINEARS)
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"use_rslora": True, "lora_bias": True}], ids=str
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lora_adapters_train(backend, name, options):
    twins = with_lora(name, backend, **options)
    for _ in range(2):  # B starts at zero, so A gets its first gradient in the second step
        found = twins.verify()
        twins.step()
    adapters = [key for key, _ in twins.ours.named_parameters() if "lora_" in key]
    assert adapters
    assert all(key in found for key in adapters)
    assert twins.has_changed(found)


@pytest.mark.parametrize(
    "backend, name",
    [*(("cpu", name) for name in WITH_LINEARS), ("triton", "ResRGATConv"), ("triton", "SGRU")],
    indirect=["backend"],
)
def test_lora_is_disabled_and_merged(backend, name):
    twins = with_lora(name, backend, init_lora_weights=False)
    adapted = twins.verify()
    assert twins.has_changed(adapted)
    model = twins.ours
    with torch.no_grad():
        with model.disable_adapter():
            assert_close(model(*twins.inputs), twins.before, 1e-9)
        model.merge_adapter()
        assert_close(model(*twins.inputs), adapted["out"], 1e-9)
        with model.disable_adapter():
            assert_close(model(*twins.inputs), twins.before, 1e-9)
        assert_close(model.merge_and_unload()(*twins.inputs), adapted["out"], 1e-9)


@on("cpu")
def test_plain_lora_keeps_the_fused_layer(backend):
    twins = with_lora("ResRGATConv", backend)
    twins.verify()
    assert twins.launched["resrgat"] == twins.launched["resrgat_backward"] == 1


@on("cpu")
@each(["ResRGATConv", "SGRU"])
def test_loras_own_dropout(backend, name):
    twins = with_lora(name, backend, init_lora_weights=False, lora_dropout=1.0)
    assert not twins.has_changed(twins.verify())
    twins.edit(lambda model: model.eval())
    assert twins.has_changed(twins.verify())


@on("cpu")
@each(WITH_LINEARS)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_dynamic_quantisation(backend, name):
    twins = Twins(name, backend, torch.float32, torch_linears=True)
    twins.edit(lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}))
    assert not paths(twins.ours, [nn.Linear])
    assert twins.has_changed(twins.verify(TOLERANCE[torch.float32], backward=False))


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    store = distributed.FileStore(str(tmp_path_factory.mktemp("gloo") / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@on("cpu")
@each(LAYERS)
@pytest.mark.filterwarnings("ignore:FSDP2")
def test_fsdp2_on_each_linear_layer(backend, name, mesh):
    from torch.distributed.fsdp import fully_shard

    twins = Twins(name, backend)
    for path in paths(twins.ours, LINEARS):
        fully_shard(twins.ours.get_submodule(path), mesh=mesh)
    fully_shard(twins.ours, mesh=mesh)
    for _ in range(2):
        found = twins.verify()
        twins.step()
    assert twins.has_changed(found)


@on("cpu")
@each(name for name in LAYERS if name != "HGTConv")
def test_hugging_faces_offloading(backend, name):
    """PyG's own `HGTConv` fails too, since its dictionaries of parameters are never loaded."""
    accelerate = pytest.importorskip("accelerate")
    twins = Twins(name, backend)
    accelerate.cpu_offload(twins.ours, backend.device)
    for _ in range(2):
        assert all(parameter.is_meta for parameter in twins.ours.parameters())
        twins.verify(backward=False)
