cc_binary(
    name = "sluice",
    srcs = [
        "arguments.cc",
        "arguments.h",
        "main.cc",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//:sluice",
        "//tools/launch",
        "@env//:glog",
    ],
)
