cc_library(
    name = "launch",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["launcher.h"],
    ),
    hdrs = ["launcher.h"],
    visibility = [
        "//test:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//core:status",
        "@env//:absl",
    ],
)
