load("@env//:paths.bzl", "PREFIX")
load("//tools/bazel:rules.bzl", "engine_library", "engine_test", "headers_only", "test_library")

package(default_testonly = True)

cc_binary(
    name = "libcuda.so.1",
    srcs = [
        "libraries/driver.cc",
        "libraries/driver.h",
        "libraries/driver_for_cudnn.cc",
    ],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
)

cc_library(
    name = "driver",
    srcs = ["libcuda.so.1"],
    hdrs = ["libraries/driver.h"],
)

# Each test links the parts of the engine that it needs.
headers_only(
    name = "engine_headers",
    deps = ["//job/cuda:loader"],
)

cc_library(
    name = "forwarding",
    hdrs = ["forwarding.h"],
    visibility = ["//test/kernels:__pkg__"],
    deps = [":engine_headers"],
)

# These calls come to the simulation first, since the real cuDNN and NVRTC do part of the work.
WRAPPED = [
    "cudnnBackendCreateDescriptor",
    "cudnnBackendDestroyDescriptor",
    "cudnnBackendExecute",
    "cudnnBackendGetAttribute",
    "cudnnBackendSetAttribute",
    "cudnnCreate",
    "cudnnDestroy",
    "cudnnGetStream",
    "cudnnSetStream",
    "cudnnSpatialTfSamplerForward",
    "nvrtcCompileProgram",
    "nvrtcCreateProgram",
    "nvrtcGetCUBIN",
    "nvrtcGetCUBINSize",
]

engine_library(
    name = "simulation",
    srcs = glob(
        [
            "**/*.cc",
            "**/*.h",
        ],
        exclude = [
            "forwarding.h",
            "tests/**",
            "libraries/driver*",
        ],
    ),
    hdrs = [
        "cpu_functions.h",
        "cuda_shim.h",
        "function.h",
        "grid.h",
        "simulation.h",
    ],
    copts = [
        "-fno-strict-aliasing",
        "-Wno-unknown-pragmas",
    ],
    data = [
        "cuda_shim.h",
        "function.h",
    ],
    linkopts = ["-Wl,--wrap=" + name for name in WRAPPED] + [
        "-Wl,--export-dynamic-symbol=SluiceCudaPluginV5",
        "-Wl,--export-dynamic-symbol=gpu_sim_*",
    ],
    local_defines = ['SLUICE_HOST_COMPILER=\\"%s/bin/x86_64-conda-linux-gnu-g++\\"' % PREFIX],
    precompiled = False,
    visibility = ["//test:__subpackages__"],
    deps = [
        ":driver",
        ":engine_headers",
        ":forwarding",
        "//comm/nccl:communicator",
        "//kernels/cuda",
        "//kernels/cuda/device:sources",
        "@cuda//:cudnn",
        "@cuda//:nvrtc",
        "@env//:glog",
    ],
)

engine_test(
    name = "training_test",
    size = "medium",
    timeout = "long",
    srcs = [
        "tests/checkpoint_test.cc",
        "tests/expectations.h",
        "tests/graphs_test.cc",
        "tests/groups_test.cc",
        "tests/language_test.cc",
        "tests/library_jobs_test.cc",
        "tests/main_job_test.cc",
        "tests/memory_test.cc",
        "tests/onnx_test.cc",
        "tests/parallel_test.cc",
        "tests/photos_test.cc",
        "tests/planted_faults_test.cc",
        "tests/precision_test.cc",
        "tests/prediction_test.cc",
        "tests/recipes_test.cc",
        "tests/resnet_run.cc",
        "tests/resnet_run.h",
        "tests/runner_test.cc",
        "tests/training_test.cc",
    ],
    data = ["//examples:fashion_mnist.yaml"],
    deps = [
        ":simulation",
        "//:sluice",
        "//test/actor:trace_check",
        "//test/job/files:scratch",
        "//test/job/language:folder_run",
        "//test/job/onnx:model_file",
        "//test/job/parallel:jobs",
        "//test/job/photos:pictures",
        "//test/job/recipes:recipe",
        "//test/tools/launch:variables",
        "//tools/cli/commands",
        "@env//:gtest_main",
        "@env//:protobuf",
    ],
)

engine_test(
    name = "loader_test",
    size = "small",
    srcs = ["tests/loader_test.cc"],
    data = ["//job/cuda:libsluice_cuda.so"],
    deps = [
        ":driver",
        "//:sluice",
        "@env//:gtest_main",
    ],
)

engine_test(
    name = "back_end_test",
    size = "medium",
    timeout = "long",  # Under ASan.
    srcs = [
        "tests/back_end_test.cc",
        "tests/capture_test.cc",
        "tests/disk_cache_test.cc",
        "tests/expectations.h",
        "tests/grid_test.cc",
        "tests/libraries_test.cc",
        "tests/nccl_test.cc",
        "tests/sampling_test.cc",
    ],
    tags = ["asan_parts"],
    deps = [
        ":simulation",
        "//comm/cpu",
        "//core/ops",
        "//job/cuda:loader",
        "//kernels/cuda:target",
        "//test/comm:mesh_cases",
        "//test/kernels:library_cases",
        "//test/kernels:op_table",
        "//test/tools/launch:variables",
        "@env//:gtest_main",
    ],
)

test_library(
    name = "faulty_gpu",
    srcs = ["tests/faulty_gpu.cc"],
    deps = [":simulation"],
)

cc_binary(
    name = "faulty_op_table",
    deps = [
        ":faulty_gpu",
        "//test/kernels:gpu_cases",
    ],
)

sh_test(
    name = "cases_test",
    size = "medium",
    srcs = ["tests/cases_test.py"],
    data = [
        ":faulty_op_table",
        "//tools:machine_check_scripts",
    ],
    env = {"PYTHONDONTWRITEBYTECODE": "1"},
)
