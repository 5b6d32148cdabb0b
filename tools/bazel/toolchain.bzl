"""C++ toolchain: conda-forge's GCC and its glibc 2.28 sysroot."""

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

def conda_gcc_config(name, prefix):
    tool = prefix + "/bin/x86_64-conda-linux-gnu-"
    tools = {t: tool + t for t in ["ar", "cpp", "gcc", "gcov", "ld", "nm", "objcopy", "objdump", "strip"]}
    cc_toolchain_config(
        name = name,
        cpu = "k8",
        compiler = "gcc",
        toolchain_identifier = "conda_gcc",
        host_system_name = "local",
        target_system_name = "local",
        target_libc = "glibc",
        abi_version = "local",
        abi_libc_version = "local",
        tool_paths = tools | {"dwp": "/bin/false", "llvm-cov": "/bin/false"},
        cxx_builtin_include_directories = [prefix + "/lib/gcc", prefix + "/x86_64-conda-linux-gnu"],
        # NDEBUG in every mode: the prebuilt Abseil lacks its debug-only symbols (Mutex::Dtor).
        compile_flags = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror", "-pthread", "-DNDEBUG"],
        cxx_flags = ["-std=c++20"],
        opt_compile_flags = ["-O2", "-fno-semantic-interposition", "-ffunction-sections", "-fdata-sections"],
        dbg_compile_flags = ["-g"],
        unfiltered_compile_flags = ["-fno-canonical-system-headers"],
        link_flags = ["-pthread", "-Wl,--as-needed", "-L" + prefix + "/lib", "-Wl,-rpath," + prefix + "/lib"],
        link_libs = ["-lstdc++", "-lm", "-ldl"],
        opt_link_flags = ["-Wl,--gc-sections"],
        supports_start_end_lib = False,  # ld.bfd
    )
