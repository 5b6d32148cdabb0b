load("//tools/bazel:rules.bzl", "engine_library")

MANIFEST = [
    "checkpoint/manifest.cc",
    "checkpoint/region.cc",
]

engine_library(
    name = "manifest",
    srcs = MANIFEST,
    hdrs = ["checkpoint/manifest.h"],
    deps = [
        "//core:tensor",
        "//job/files",
    ],
)

# The C++ API.
engine_library(
    name = "api",
    srcs = glob(
        [
            "*.cc",
            "checkpoint/*.cc",
            "models/*.cc",
            "nn/*.cc",
            "planner/*.cc",
        ],
        exclude = MANIFEST,
    ),
    hdrs = glob(
        [
            "*.h",
            "checkpoint/*.h",
            "models/*.h",
            "nn/*.h",
            "planner/*.h",
        ],
        exclude = [
            "checkpoint/manifest.h",
            "sluice.h",
        ],
    ),
    implementation_deps = ["@env//:dlpack"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        ":manifest",
        "//actor",
        "//comm",
        "//core",
        "//core:cache_folder",
        "//job/cuda:loader",
        "//job/files",
        "//kernels/cpu",
        "//kernels/cuda:target",
        "//scheduler",
    ],
)

engine_library(
    name = "job",
    hdrs = ["sluice.h"],
    visibility = ["//:__pkg__"],
    deps = [
        ":api",
        "//job/files:json_schema",
        "//job/onnx",
        "//job/train",
    ],
)
