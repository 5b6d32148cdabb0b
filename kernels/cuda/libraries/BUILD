# The ops that cuDNN and cuBLASLt run.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//kernels/cuda:__pkg__",
    "//kernels/cuda/ops:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "attention_places.h",
    "fused_attention.h",
    "led_chain.h",
    "sampler.h",
]

engine_library(
    name = "libraries",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC + [
            "sdpa.cc",
            "sdpa.h",
        ],
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        ":sdpa",
        "@cuda//:headers",
        "@env//:glog",
    ],
    deps = [
        "//kernels/cuda:engine_headers",
        "//kernels/cuda/runtime",
    ],
)

# The one file that includes cudnn-frontend, which is slow to compile. So it is not optimised, is the same under a
# sanitizer, and includes nothing of the engine.
cc_library(
    name = "sdpa",
    srcs = ["sdpa.cc"],
    hdrs = ["sdpa.h"],
    copts = ["-O0"],
    implementation_deps = ["@cuda_headers//:cudnn_frontend"],
    linkstatic = True,
    visibility = ["//visibility:private"],
    deps = ["@env//:absl"],
)
