/* The vector primitives for AVX2 with AVX-VNNI. They are avx2.h's, but for the integer dots. */
#define HAS_VNNI 1
#include "avx2.h"
