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
