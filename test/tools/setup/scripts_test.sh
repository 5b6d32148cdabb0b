#!/usr/bin/env bash
# Runs the set-up scripts in a scratch checkout, with stand-ins for Bazel, apt and the download sites.
set -euo pipefail

scripts=$PWD/tools

fail() {
  echo "FAILED: $*"
  exit 1
}

expect_eq() { [[ $1 == "$2" ]] || fail "got \"$1\", expected \"$2\""; }

# expect_failure TEXT COMMAND...
expect_failure() {
  if "${@:2}" >log 2>&1; then fail "${*:2} succeeded"; fi
  grep -qF -- "$1" log || fail "no \"$1\" in: $(cat log)"
}

# script FILE: its body comes from stdin.
script() {
  mkdir -p "$(dirname "$1")"
  { echo '#!/usr/bin/env bash' && cat; } >"$1"
  chmod +x "$1"
}

# Without micromamba or apt, whatever this machine has.
enter_scratch_checkout() {
  cd "$(mktemp -d -p "$TEST_TMPDIR" 'a checkout.XXXX')"
  cp -rL "$scripts" tools
  mkdir bin
  local tool
  for tool in awk bash cat chmod cp curl cut dirname find flock grep gzip mkdir mktemp mv readlink rm \
    sha256sum sleep sort tail touch uname wc; do
    ln -s "$(command -v "$tool")" bin/
  done
  export PATH=$PWD/bin SLUICE_CACHE=$PWD/cache
  site=$(mktemp -d -p "$TEST_TMPDIR")
  export SLUICE_MICROMAMBA_RELEASES=file://$site SLUICE_FASHION_MNIST_URL=file://$site
}

test_micromamba_is_downloaded_and_verified() {
  expect_failure "cannot download micromamba" tools/bazelw --print-env
  local release=$site/2.9.0-0/micromamba-linux-64
  script "$release" <<'END'
while [[ $1 != -p ]]; do shift; done
mkdir "$2" && echo created >>"$SLUICE_CACHE/calls"
END
  echo 0123 >"$release.sha256"
  expect_failure "does not match its published checksum" tools/bazelw --print-env
  [[ ! -e cache/calls ]] || fail "ran a damaged download"

  sha256sum <"$release" >"$release.sha256"
  tools/bazelw --print-env >first &
  tools/bazelw --print-env >second
  wait $!
  expect_eq "$(cat first)" "$(cat second)"
  expect_eq "$(cat cache/calls)" created
}

test_damaged_data_is_not_installed() {
  [[ -d /usr/share/datasets/fashion-mnist ]] && return # Nothing would be fetched.
  local file
  for file in {train,t10k}-{images-idx3,labels-idx1}-ubyte.gz; do echo other | gzip >"$site/$file"; done
  expect_failure "has the wrong checksum" tools/setup/fashion_mnist
  grep -q "cannot get Fashion-MNIST" log || fail "$(cat log)"
  [[ ! -e examples/data ]] || fail "installed it"
}

test_damaged_weights_are_not_installed() {
  local file folder=$site/timm/resnet18.a1_in1k/resolve/491b427b45c94c7fb0e78b5474cc919aff584bbf
  export HF_ENDPOINT=file://$site
  expect_failure "set HF_ENDPOINT" tools/setup/hub_model resnet18.a1_in1k
  mkdir -p "$folder"
  for file in config.json model.safetensors; do echo other >"$folder/$file"; done
  expect_failure "has the wrong checksum" tools/setup/hub_model resnet18.a1_in1k
  [[ ! -e examples/data ]] || fail "installed it"
  expect_eq "$(find cache -name 'resnet18*')" ""
}

test_every_fourth_stamp_is_held_out() {
  local folder
  export SLUICE_TUXPAINT_STAMPS=stamps
  expect_failure "has only 0 photographs" tools/setup/stamps
  for folder in animals/{birds,mammals} symbols/money plants/flowers food/fruit; do
    mkdir -p stamps/"$folder"/{cartoon,x}
    touch stamps/"$folder"/{a,a_mirror,b,c,cartoon/d,x/a,x/b}.png
  done
  tools/setup/stamps
  cd examples/data/stamps
  expect_eq "$(echo train/coin/* val/coin/*)" "$(echo train/coin/{a,b,c,x-b}.png val/coin/x-a.png)"
}

test_builds_once_for_each_state_of_the_sources() {
  script tools/bazelw <<'END'
[[ $1 == info ]] && echo "$PWD/out" && exit
echo chatter
grep -q error core/main.cc && exit 1
echo built >>calls
mkdir -p out/tools/cli out/examples out/job/cuda
touch out/libsluice.so out/examples/mlp out/job/cuda/libsluice_cuda.so
cp core/main.cc out/tools/cli/sluice
END
  script core/main.cc <<'END'
echo "$$ ${PWD##*/} $*"
END
  local sluice=$PWD/tools/setup/build_and_run first second
  (cd core && exec "$sluice" run "a b") >first 2>/dev/null &
  first=$!
  "$sluice" plan >second 2>/dev/null &
  second=$!
  wait $first $second
  expect_eq "$(cat first)" "$first core run a b"
  expect_eq "$(wc -l <calls)" 1

  [[ $("$sluice" launch -- //examples:mlp 2>/dev/null) == *"launch -- $SLUICE_CACHE/builds/"*/mlp ]] ||
    fail "the label was not replaced"

  echo error >>core/main.cc
  expect_failure "the build failed" "$sluice" run

  # An old build goes, but not while a job runs from it.
  script core/main.cc <<'END'
echo "$0" >running
while [[ ! -e stop ]]; do sleep 0.05; done
END
  "$sluice" run 2>/dev/null &
  while [[ ! -s running ]]; do sleep 0.05; done
  touch -d '3 days ago' cache/builds/*
  echo "echo new" | script core/main.cc
  expect_eq "$("$sluice" run 2>/dev/null)" new
  [[ -x $(cat running) ]] || fail "removed a running job's files"
  expect_eq "$(find cache/builds -name sluice | wc -l)" 2
  touch stop
  wait $!
}

test_counts_cases_and_failures_outside_them() {
  script tools/setup/fashion_mnist </dev/null
  script tools/bazelw <<'END'
cp events "${3#--build_event_json_file=}"
exit "$(cat status)"
END
  cat >"$site/test.xml" <<'END'
<testsuites><testsuite>
<testcase name="a" status="run" /><testcase name="b" status="run" />
<testcase name="c" status="run" result="skipped"><skipped message="no GPU"></skipped></testcase>
</testsuite></testsuites>
END
  result() { echo '{"id":{"testResult":{}},"testResult":{"uri":"file://'"$site"'/test.xml","status":"'"$1"'"}}'; }
  result PASSED >events
  echo 0 >status
  expect_eq "$(tools/test)" "2 passed, 0 failed, 1 skipped"
  echo 1 >status
  expect_failure "2 passed, 1 failed, 1 skipped" tools/test
  { result TIMEOUT && echo '{"id":{"targetCompleted":{}},"completed":{"failureDetail":{}}}'; } >events
  expect_failure "2 passed, 2 failed, 1 skipped" tools/test
}

for name in $(compgen -A function test_); do
  echo "$name"
  (
    enter_scratch_checkout
    "$name"
  )
done
