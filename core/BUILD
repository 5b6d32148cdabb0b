load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

package(default_visibility = ["//:__subpackages__"])

engine_library(
    name = "status",
    hdrs = ["status.h"],
    deps = ["@env//:absl"],
)

engine_library(
    name = "cache_folder",
    hdrs = ["cache_folder.h"],
)

engine_library(
    name = "tensor",
    srcs = [
        "mesh.cc",
        "tensor.cc",
        "tensor_type.cc",
    ],
    hdrs = [
        "half.h",
        "hash.h",
        "initializer.h",
        "mesh.h",
        "names.h",
        "optimizer.h",
        "parallel.h",
        "portable.h",
        "sampling_options.h",
        "tensor.h",
        "tensor_type.h",
    ],
    deps = [":status"],
)

# What a back end implements.
engine_library(
    name = "backend",
    srcs = [
        "expr.cc",
        "kernel_spec.cc",
    ],
    hdrs = [
        "communicator.h",
        "device.h",
        "expr.h",
        "kernel_spec.h",
        "scalar_ops.h",
        "target.h",
    ],
    deps = [
        ":tensor",
        "@env//:glog",
    ],
)

# The graph and its ops.
engine_library(
    name = "core",
    srcs = [
        "graph.cc",
        "op.cc",
        "ops/rules.h",
        "signatures.cc",
    ] + glob(["ops/*.cc"]),
    hdrs = [
        "graph.h",
        "op.h",
        "ops/attention.h",
        "ops/build.h",
        "ops/collectives.h",
        "ops/cross_entropy.h",
        "ops/given_gradient.h",
        "ops/norm.h",
        "ops/ops.h",
        "signatures.h",
    ],
    deps = [":backend"],
)

proto_cc_library(
    name = "plan_proto",
    srcs = ["plan.proto"],
)

engine_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = ["plan.h"],
    deps = [
        ":backend",
        ":plan_proto",
    ],
)
