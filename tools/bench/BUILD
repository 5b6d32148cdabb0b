cc_binary(
    name = "time_op",
    srcs = ["time_op.cc"],
    deps = ["//:sluice"],
)
