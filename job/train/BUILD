# The commands that take a job file.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

PUBLIC = [
    "commands.h",
    "data_wait.h",
    "dataset.h",
    "image_settings.h",
    "job_setup.h",
    "model/class_names.h",
    "model/family.h",
    "model/job_model.h",
    "model/pretrained.h",
    "objective.h",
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
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//job/checkpoint",
        "//job/checkpoint:manifest",
        "//job/config:scalars",
        "//job/cuda:loader",
        "//job/files",
        "//job/models",
        "//job/nn",
        "//job/nn:headers",
        "//job/observe",
        "//job/planner",
        "//job/ranks",
        "//job/runner",
        "//kernels/cpu",
        "//kernels/cpu/runtime",
        "@env//:glog",
    ],
    deps = [
        "//core:tensor",
        "//core/backend:types",
        "//core/graph",
        "//job:api",
        "//job/config",
        "//job/config:job_proto",
        "//job/data",
        "//job/data/image",
        "//job/io",
        "//job/onnx",
        "//job/record",
        "@env//:json",
    ],
)
