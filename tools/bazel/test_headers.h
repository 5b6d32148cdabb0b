// Precompiled for tests.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tools/bazel/common_headers.h"
