cc_binary(
    name = "sluice",
    srcs = [
        "arguments.cc",
        "arguments.h",
        "main.cc",
        "rank.cc",
        "rank.h",
        "version.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//:sluice",
        "//tools/launch",
        "@env//:glog",
    ],
)
