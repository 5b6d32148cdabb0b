# shellcheck shell=bash
# Makes Bazel's programs and libraries independent of the environment that built them. Sourced after common.sh.

cuda_home=${CUDA_HOME:-/usr/local/cuda}

# What a bundle leaves to the machine, by the start of its name. glibc loads libgcc_s itself, and rdma-core must
# suit the machine's drivers.
machines_own='^(ld-linux|lib(c|dl|gcc_s|m|mvec|pthread|resolv|rt|util|ibverbs|mlx5|efa)\.so|lib(cu(blas|dnn)|nccl|nvrtc))'
# These are opened, or find their modules, by their names.
keeps_its_name='^lib(dnnl|uc[cmpst])'

binutils() { "$env/bin/x86_64-conda-linux-gnu-$1" "${@:2}"; }

# Empty if there is a whole toolkit.
missing_from_cuda_toolkit() {
  local file
  for file in bin/nvcc include/cudnn_graph.h include/nccl.h; do
    [[ -e $cuda_home/$file ]] || { echo "$cuda_home/$file" && return; }
  done
}

# build TARGET...: sets `env`, and `outputs` to Bazel's folder of results.
build() {
  local interval=20
  [[ -t 2 ]] && interval=0.2
  tools/bazelw build --show_result=0 --ui_event_filters=-info --show_progress_rate_limit="$interval" "$@" \
    </dev/null >&2 || die "the build failed"
  env=$(tools/bazelw --print-env)
  outputs=$(tools/bazelw info bazel-bin 2>/dev/null </dev/null)
}

# copy_outputs FOLDER TARGET...
copy_outputs() {
  local target
  for target in "${@:2}"; do install -D -t "$1" "${outputs:?}/${target/://}"; done
}

# copy_library PATH FOLDER: from the environment's lib/. Adds it to `bundled`.
copy_library() {
  [[ -e $2/$1 ]] && return
  [[ -e $env/lib/$1 ]] || die "$1 is needed, but is neither in $env/lib nor left to the machine"
  install -D "$env/lib/$1" "$2/$1"
  bundled+=("$1")
  copy_needs "$2/$1" "$2"
}

# copy_needs FILE FOLDER
copy_needs() {
  local name
  for name in $("$env/bin/patchelf" --print-needed "$1"); do
    [[ $name =~ $machines_own || $name == libsluice* || $name == libuct_ib.* ]] || copy_library "$name" "$2"
  done
}

# Prints patchelf's map for the symbols that a program's own zlib, OpenSSL, glog or Protobuf would have too. With
# equal names, whichever library was loaded first would serve both the program and the engine.
private_symbols() {
  local folder=$1
  {
    binutils nm -D --defined-only "$folder"/lib{crypto,z,gif,jpeg,png16,webp,webpdemux,sharpyuv,utf8_validity,pcre2-8,utf8proc}.so.* |
      awk '$2 ~ /^[BDRT]$/ && $3 !~ /^_(init|fini|end|edata|_bss_start)$/ { print $3 }'
    binutils nm -D --defined-only "$folder"/lib{glog,gflags,protobuf,yaml-cpp}.so.* "${@:2}" |
      awk '$3 ~ /6google|6gflags|4YAML|^_ZN[0-9]fL/ { print $3 }'
  } | sed 's/@.*//' | sort -u | sed 's/.*/& sluice_&/'
}

# conda's libraries look for settings and modules where they were installed. The new path is as long as the old.
forget_environment() {
  local file nowhere
  nowhere=$(printf '%-*s' "$(printf %s "$env" | wc -c)" /dev/null | tr ' ' /)
  for file; do
    if grep -qF -- "$env" "$file"; then
      LC_ALL=C sed -i "s|$(printf %s "$env" | sed 's/[][\\.*^$|]/\\&/g')|$nowhere|g" "$file"
    fi
  done
}

# bundle TOP [LIBRARY...]: fills TOP/lib/sluice with what TOP/bin/* and TOP/lib/*.so need, and with the given
# libraries of the environment. Sets `bundled` to their paths under the environment's lib/.
#
# They get names of their own, as in a Python wheel. A program then keeps its compiler's libstdc++, older or newer
# than ours. That one is loaded first and serves the engine too, which takes from ours only what it lacks.
# shellcheck disable=SC2016
bundle() {
  local top=$1 private=$1/lib/sluice file name search renames=() ours=("$1"/bin/* "$1"/lib/*.so)
  bundled=()
  for file in "${ours[@]}"; do copy_needs "$file" "$private"; done
  # The last two kinds are opened at run time, and bring UCC and UCX with them.
  for name in "${@:2}" ucc/libucc_{cl_basic,ec_cpu,mc_cpu,tl_self,tl_ucp}.so ucx/libuct_ib{,_mlx5,_efa}.so.0; do
    copy_library "$name" "$private"
  done
  local all=("${ours[@]}" "${bundled[@]/#/"$private/"}")
  binutils strip --strip-unneeded "${all[@]}"
  private_symbols "$private" "${ours[@]}" >"$top/symbols"

  for name in "${bundled[@]}"; do
    [[ ${name##*/} =~ $keeps_its_name ]] || renames+=(--replace-needed "$name" "libsluice_${name#lib}")
  done
  for file in "${all[@]}"; do
    name=${file##*/}
    # RPATH, unlike RUNPATH, goes before LD_LIBRARY_PATH, where a cluster may have another UCX or oneDNN.
    case $file in
      "$top"/bin/*) search='$ORIGIN/../lib:$ORIGIN/../lib/sluice' ;;
      "$private"/*/*) search='$ORIGIN:$ORIGIN/..' ;;
      "$private"/*) search='$ORIGIN' ;;
      *) search='$ORIGIN/sluice' ;;
    esac
    if binutils nm -D --without-symbol-versions "$file" |
      awk 'NR == FNR { private[$1]; next } $NF in private { found = 1 } END { exit !found }' "$top/symbols" -; then
      "$env/bin/patchelf" --rename-dynamic-symbols "$top/symbols" "$file"
    fi
    "$env/bin/patchelf" "${renames[@]}" "$file"
    if [[ $name == libsluice_cuda.so ]]; then
      # Here LD_LIBRARY_PATH is to go first, as it chooses NVIDIA's libraries.
      "$env/bin/patchelf" --set-rpath "\$ORIGIN:$search:${nvidia_wheels:+$nvidia_wheels:}$cuda_home/lib64:$cuda_home/lib" "$file"
    else
      "$env/bin/patchelf" --force-rpath --set-rpath "$search" "$file"
    fi
    forget_environment "$file"
    if [[ $file == "$private"/* && ! $name =~ $keeps_its_name ]]; then
      "$env/bin/patchelf" --set-soname "libsluice_${name#lib}" "$file"
      mv "$file" "$private/libsluice_${name#lib}"
    fi
  done
  rm "$top/symbols"
}
