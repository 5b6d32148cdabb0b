load("//tools/bazel:rules.bzl", "engine_library")

PUBLIC = [
    "checker.h",
    "compiler.h",
    "conversation.h",
    "cost_model.h",
    "forecast.h",
    "layers.h",
    "options.h",
    "passes.h",
    "patterns.h",
    "precision.h",
    "report.h",
    "rewriter.h",
]

engine_library(
    name = "scheduler",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//core",
        "//core:plan",
    ],
)
