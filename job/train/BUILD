load("//tools/bazel:rules.bzl", "engine_library")

PUBLIC = [
    "commands.h",
    "data_wait.h",
    "dataset.h",
    "image_settings.h",
    "job_setup.h",
    "model/class_names.h",
    "model/job_model.h",
    "model/pretrained.h",
    "report.h",
    "row_pieces.h",
    "save_clock.h",
    "saved_model.h",
    "sources/photo_loader.h",
    "sources/photo_source.h",
    "sources/pixel_input.h",
    "sources/sample_source.h",
    "timing.h",
]

engine_library(
    name = "train",
    srcs = glob(
        [
            "**/*.cc",
            "**/*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    visibility = ["//job:__pkg__"],
    deps = [
        "//core:tensor",
        "//job:api",
        "//job/cuda:loader",
        "//job/data",
        "//job/files",
        "//job/files:job_file",
        "//job/files:scalars",
        "//job/image",
        "//job/observe",
        "//job/onnx",
        "//kernels/cpu",
        "@env//:glog",
        "@env//:json",
    ],
)
