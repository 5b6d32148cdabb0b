// Not built.
#pragma once
#define SLUICE_CROSS_ENTROPY_KERNELS(X)
