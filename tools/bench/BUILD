# Benchmarks beside other programs.

cc_binary(
    name = "conv_floor",
    srcs = ["conv_floor.cc"],
    copts = [
        "-ffp-contract=fast",
        "-fopenmp",
    ],
    linkopts = ["-fopenmp"],
    deps = [
        "@env//:absl",
        "@env//:onednn",
    ],
)

cc_binary(
    name = "time_op",
    srcs = ["time_op.cc"],
    deps = ["//:sluice"],
)

cc_binary(
    name = "time_save",
    srcs = ["time_save.cc"],
    deps = ["//:sluice"],
)

cc_binary(
    name = "time_ranks",
    srcs = ["time_ranks.cc"],
    deps = ["//:sluice"],
)

cc_binary(
    name = "time_layer",
    srcs = ["time_layer.cc"],
    deps = ["//:sluice"],
)

cc_binary(
    name = "time_tokenizer",
    srcs = ["time_tokenizer.cc"],
    deps = [
        "//:sluice",
        "@env//:json",
    ],
)
