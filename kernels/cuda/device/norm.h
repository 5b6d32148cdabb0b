// Not built.
#pragma once
#define SLUICE_NORM_KERNELS(X)
