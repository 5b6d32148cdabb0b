exports_files(glob(["*.yaml"]))

cc_binary(
    name = "train_mlp",
    srcs = ["train_mlp.cc"],
    visibility = ["//test:__subpackages__"],
    deps = ["//:sluice"],
)
