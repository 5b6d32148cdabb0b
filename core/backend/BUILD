# What a back end implements, and the types in which it is asked.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = ["//:__subpackages__"])

engine_library(
    name = "types",
    srcs = [
        "mesh.cc",
        "tensor_type.cc",
    ],
    hdrs = [
        "host_tensor.h",
        "mesh.h",
        "tensor_type.h",
    ],
    deps = [
        "//core:tensor",
        "//core/base",
    ],
)

engine_library(
    name = "backend",
    srcs = [
        "attrs.cc",
        "expr.cc",
    ],
    hdrs = [
        "attrs.h",
        "communicator.h",
        "device.h",
        "expr.h",
        "fields.h",
        "kernel_spec.h",
        "scalar_ops.h",
        "target.h",
    ],
    implementation_deps = [
        "//core/base",
        "@env//:glog",
    ],
    deps = [
        ":types",
        "//core:tensor",
        "@env//:pfr",
    ],
)
