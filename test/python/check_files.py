"""Compares Sluice with ONNX Runtime on files as they are published or usually exported.

    tools/pytorch --sluice test/python/check_files.py [NAME...]

The detectors have random weights, which are scaled so that their scores spread.
"""

import pathlib
import sys
import tempfile
import time
import warnings

import huggingface_hub
import numpy as np
import onnxruntime
import sluice
import torch
import torchvision


def minilm(_):
    ids = np.random.default_rng(0).integers(1000, 20000, (4, 64))
    mask = (np.arange(64) < np.array([[64], [9], [30], [51]])).astype(np.int64)
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return path, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def exported(model, path):
    """With the norms' statistics of one batch, and then another image than the export's."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
    boxes = {"boxes": torch.tensor([[9.0, 9, 99, 99]]), "labels": torch.tensor([1])}
    with torch.no_grad():
        model.train()(list(torch.rand(4, 3, 320, 320)), [boxes] * 4)
    names = {"input_names": ["images"], "output_names": ["a", "b", "c"]}
    torch.onnx.export(
        model.eval(), (torch.rand(1, 3, 320, 320),), path, dynamo=False, opset_version=11, **names
    )
    return path, {"images": torch.rand(1, 3, 320, 320).numpy()}


def ssdlite(path):
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    return exported(model, path)


def faster_rcnn(path):
    model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None, min_size=320, max_size=320
    )
    model.roi_heads.box_predictor.cls_score.weight.data.mul_(10)
    return exported(model, path)


def timed(predict):
    times = []
    for _ in range(4):
        start = time.monotonic()
        outputs = predict()
        times.append(time.monotonic() - start)
    return outputs, min(times) * 1000


def check(make, folder):
    torch.manual_seed(0)
    path, inputs = make(pathlib.Path(folder, "model.onnx"))
    session = onnxruntime.InferenceSession(path)
    expected, theirs = timed(lambda: session.run(None, inputs))
    program = sluice.compile(path)
    outputs, ours = timed(lambda: program.predict(**inputs))
    for port, want in zip(session.get_outputs(), expected, strict=True):
        assert want.size > 0
        np.testing.assert_allclose(
            outputs[port.name], want, rtol=1e-3, atol=1e-3 * np.abs(want).max(), strict=True
        )
    return f"{[want.shape for want in expected]} agree; {ours:.0f} ms beside {theirs:.0f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)
    for make in (minilm, ssdlite, faster_rcnn):
        if make.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{make.__name__}: {check(make, folder)}", flush=True)
