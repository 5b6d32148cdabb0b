# The public headers of the C++ API. Their code is in the folders below.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//:__pkg__",
    "//job:__subpackages__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "api",
    hdrs = [
        "builder.h",
        "chat.h",
        "cluster.h",
        "custom_op.h",
        "dlpack.h",
        "generator.h",
        "grouped_matmul.h",
        "lora.h",
        "ops.h",
        "optimizer.h",
        "placement.h",
        "predictor.h",
        "program.h",
        "scope.h",
        "source.h",
        "trainer.h",
    ],
    deps = ["//core:tensor"],
)

engine_library(
    name = "c_api",
    hdrs = ["c.h"],
    deps = ["@env//:dlpack"],
)

engine_library(
    name = "tokenizer_api",
    hdrs = ["tokenizer.h"],
    deps = ["@env//:absl"],
)

# The whole engine.
engine_library(
    name = "job",
    hdrs = ["sluice.h"],
    deps = [
        ":api",
        "//actor",
        "//comm/control",
        "//comm/cpu",
        "//job/c",
        "//job/checkpoint",
        "//job/checkpoint:manifest",
        "//job/compile",
        "//job/config",
        "//job/config:json_schema",
        "//job/config:scalars",
        "//job/cuda:loader",
        "//job/data",
        "//job/data/image",
        "//job/data/sources",
        "//job/data/text/corpus",
        "//job/data/text/template",
        "//job/data/text/tokenizer",
        "//job/files",
        "//job/generate",
        "//job/io",
        "//job/models",
        "//job/nn",
        "//job/nn:headers",
        "//job/observe",
        "//job/onnx",
        "//job/optim",
        "//job/planner",
        "//job/ranks",
        "//job/record",
        "//job/runner",
        "//job/setup",
        "//job/train",
        "//kernels/cpu",
        "//kernels/cuda:target",
        "//scheduler",
        "@env//:glog",
        "@env//:json",
    ],
)
