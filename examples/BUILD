exports_files(glob(["*.yaml"]))

filegroup(
    name = "jobs",
    srcs = glob(["*.yaml"]),
    visibility = ["//test:__subpackages__"],
)

cc_binary(
    name = "train_mlp",
    srcs = ["train_mlp.cc"],
    visibility = ["//test:__subpackages__"],
    deps = ["//:sluice"],
)

cc_binary(
    name = "spatial_transformer",
    srcs = ["spatial_transformer.cc"],
    deps = [
        "//:sluice",
        "@env//:zlib",
    ],
)

[
    cc_binary(
        name = name,
        srcs = [name + ".cc"],
        visibility = ["//test:__subpackages__"],
        deps = ["//:sluice"],
    )
    for name in [
        "diffusion",
        "gan",
    ]
]

# Users build it with CMake.
cc_binary(
    name = "fit_wave",
    srcs = ["cmake/fit_wave.cc"],
    deps = [
        "//:sluice",
        "@env//:dlpack",
    ],
)
