"""Records what Pillow, torchvision and timm do, in expected.safetensors beside this file.

    tools/pytorch test/job/transforms/make_expected.py

A result's name holds its arguments, separated by spaces.
"""

import io
import pathlib
import random
from unittest import mock

import numpy as np
import timm.data
from PIL import Image
from safetensors.numpy import save_file
from timm.data import auto_augment, random_erasing
from torchvision import transforms

FILTERS = ["bilinear", "bicubic"]
DRAWS = 200_000
results = {}


def picture(width, height):
    """Red has hard edges over the whole range, green is noise, and blue is a faint wave."""
    y, x = np.mgrid[:height, :width]
    red = ((x + 2 * y) // 7 + x // 5) % 2 * 255
    green = np.random.randint(0, 256, (height, width))
    blue = 110 + 60 * np.sin(x / 3) * np.cos(y / 4)
    return Image.fromarray(np.stack([red, green, blue], -1).astype(np.uint8))


def swin(size=224, interpolation="bicubic"):
    steps = timm.data.create_transform(
        size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation=interpolation,
        re_prob=0.25,
        re_mode="pixel",
    ).transforms
    crop, _flip, augment, _to_tensor, _normalise, erase = steps  # So there is no colour jitter.
    return crop, augment, erase


def record_operation(name, image, kind, index, magnitude):
    operation = swin(interpolation=FILTERS[kind])[1].ops[index]
    operation.prob, operation.magnitude, operation.magnitude_std = 1, magnitude, 0
    previous = None
    for negative in (0, 1):
        with mock.patch.object(auto_augment.random, "random", return_value=negative):
            result = np.array(operation(image))
        if not np.array_equal(result, previous):
            results[f"augment {name} {kind} {index} {magnitude} {negative}"] = previous = result


def record_operations(images):
    for index, operation in enumerate(swin()[1].ops):
        for magnitude in (2.7, 8.9, 10) if operation.level_fn else (9,):
            record_operation("small", images["small"], 1, index, magnitude)
        if operation.name.startswith(("Rotate", "Shear", "Translate")):
            record_operation("small", images["small"], 0, index, 9.3)
        if operation.name == "Equalize":
            record_operation("wide", images["wide"], 1, index, 9)
        for name in ("dot", "tiny"):
            record_operation(name, images[name], 1, index, 9)


def record_resizes(images):
    for kind, name in enumerate(FILTERS):
        resample = Image.Resampling[name.upper()]
        for box, size in [
            ((0, 0, 61, 47), (19, 13)),
            ((3, 5, 44, 40), (31, 9)),
            ((50, 40, 61, 47), (25, 18)),
            ((7, 2, 20, 13), (13, 11)),
            ((0, 0, 61, 47), (1, 2)),
        ]:
            arguments = " ".join(map(str, (kind, *box)))
            results[f"resize wide {arguments}"] = np.array(images["wide"].crop(box).resize(size, resample))
        for image, resize, crop in [
            ("wide", 20, (17, 17)),
            ("wide", 21, (14, 22)),
            ("wide", 12, (17, 12)),
            ("wide", 8, (15, 15)),
            ("tall", 40, (19, 15)),
            ("dot", 8, (7, 7)),
            ("thread", 8, (7, 7)),
            ("jpeg", 16, (13, 13)),
        ]:
            resized = transforms.Resize(resize, transforms.InterpolationMode(name))(images[image])
            results[f"centre {image} {kind} {resize}"] = np.array(transforms.CenterCrop(crop)(resized))


def record_distribution(name, values):
    """Some values, and for each the share of the sample that is no greater."""
    values = np.array(values, np.float64)
    points = np.unique(np.quantile(values, np.linspace(0, 1, 41), method="nearest"))
    results[f"distribution {name}"] = np.array([(point, np.mean(values <= point)) for point in points])


def record_boxes(name, boxes):
    left, top, width, height = np.array(boxes).T
    for part, values in [("left", left), ("top", top), ("width", width), ("height", height)]:
        record_distribution(f"{name} {part}", values)
    record_distribution(f"{name} area", width * height)


def record_crops():
    crop = swin()[0]
    for size in [(500, 375), (60, 400), (900, 31)]:
        image = Image.new("RGB", size)
        drawn = (crop.get_params(image, crop.scale, crop.ratio) for _ in range(DRAWS))
        record_boxes(f"crop {size[0]}", [(left, top, width, height) for top, left, height, width in drawn])


def record_erasures():
    class Canvas:
        box = (0, 0, 0, 0)

        def __setitem__(self, where, _noise):
            _, rows, columns = where
            self.box = (columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start)

    erase = swin()[2]
    canvases = [Canvas() for _ in range(DRAWS)]
    with mock.patch.object(random_erasing, "_get_pixels", lambda *_, **__: None):
        for canvas in canvases:
            erase._erase(canvas, 3, 160, 224, None)
    record_boxes("erasure", [canvas.box for canvas in canvases])


def record_augmentations():
    augment = swin()[1]
    for index, operation in enumerate(augment.ops):
        operation.level_fn = lambda magnitude, _: (auto_augment._randomly_negate(magnitude),)
        operation.aug_fn = lambda applied, magnitude, index=index, **_: [*applied, (index, magnitude)]
    images = [augment([]) for _ in range(DRAWS)]
    record_distribution("operations per image", [len(applied) for applied in images])
    record_distribution("operation", [index for applied in images for index, _ in applied])
    record_distribution("magnitude", [magnitude for applied in images for _, magnitude in applied])


def main():
    random.seed(0)
    np.random.seed(0)
    sizes = {"dot": (1, 1), "tiny": (2, 3), "small": (25, 17), "wide": (61, 47), "tall": (13, 30)}
    images = {name: picture(*size) for name, size in sizes.items()}
    results.update({f"image {name}": np.array(image) for name, image in images.items()})
    images["thread"] = Image.fromarray((np.arange(90_000) * 37 % 251).astype(np.uint8).reshape(-1, 1, 3))
    jpeg = io.BytesIO()
    picture(19, 15).resize((203, 157), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=60)
    results["file jpeg"] = np.frombuffer(jpeg.getvalue(), np.uint8)
    images["jpeg"] = Image.open(jpeg)

    record_operations(images)
    record_resizes(images)
    record_crops()
    record_erasures()
    record_augmentations()
    save_file(results, pathlib.Path(__file__).with_name("expected.safetensors"))


if __name__ == "__main__":
    main()
