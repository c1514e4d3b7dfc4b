"""Programs that hold standard ops only, run on a graph of another size."""

import pytest
import torch
from cases import OPTIONS, PUBLIC, RELATIONS, TOLERANCE, Trial, assert_close, each, random_edges

import resrgat_fast as rf


def exported(trial):
    trial.case.eval()
    trial.use(random_edges(11, 37))
    edges = torch.export.Dim("edges", min=0 if trial.case.prepares else 2 * RELATIONS)
    sizes = {"node": torch.export.Dim("nodes"), "edge": edges, "type": None}
    sizes["size"] = sizes["node"]
    inputs = (*trial.raw(), *(feature.detach() for feature in trial.features))
    shapes = torch.export.ShapesCollection()
    for tensor, kind in zip(inputs[2:], trial.case.lines, strict=True):
        shapes[tensor] = {0: sizes[kind]}
    for ids in inputs[:2]:
        if ids is not None:
            shapes[ids] = {ids.dim() - 1: sizes["edge"]}
    program = torch.export.export(trial.case, inputs, dynamic_shapes=shapes)
    assert "resrgat_fast" not in str(program.graph)
    trial.use(random_edges(17, 26))
    return program


@each(PUBLIC | OPTIONS)
def test_export(name):
    trial = Trial(name)
    out = exported(trial).module()(*trial.raw(), *trial.features)
    assert_close(out, trial.oracle()["out"], 1e-9)


@each([*PUBLIC, "ResRGATConv-all"])
def test_onnx(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    trial = Trial(name, dtype=torch.float32)
    model = torch.onnx.export(exported(trial), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    arrays = [t.detach().numpy() for t in (*trial.raw(), *trial.features) if t is not None]
    feed = {spec.name: array for spec, array in zip(session.get_inputs(), arrays, strict=True)}
    (out,) = session.run(None, feed)
    assert_close(torch.from_numpy(out), trial.oracle()["out"], TOLERANCE[torch.float32])


@pytest.mark.parametrize("bad", [-1, 17])
def test_an_exported_layer_gives_no_number_for_a_bad_id(bad):
    trial = Trial("ResRGATConv")
    module = exported(trial).module()
    trial.edge_index[0, 0] = bad
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        module(*trial.raw(), *trial.features)


class Softmax(torch.nn.Module):
    def forward(self, src, index, ptr):
        return rf.segment_softmax(src, index), rf.segment_softmax(src, ptr=ptr)


def test_export_of_softmax_with_ptr_and_without_a_size():
    def inputs(lengths):
        lengths = torch.tensor(lengths)
        index = torch.repeat_interleave(lengths)
        return torch.randn(len(index), 2), index, torch.cat([index[:1] * 0, lengths.cumsum(0)])

    free = [{0: torch.export.Dim.DYNAMIC}] * 3
    module = torch.export.export(Softmax(), inputs([2, 0, 3]), dynamic_shapes=free).module()
    other = inputs([0, 4, 1, 0, 3, 0])
    torch.testing.assert_close(module(*other), Softmax()(*other))
