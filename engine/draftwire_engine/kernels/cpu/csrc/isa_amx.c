/* The kernels for AVX-512 with AMX, whose tiles multiply 16 rows in the time of one. */
#include "kernels.h"

#ifdef BUILDS_AMX
#include "avx512.h"

#define TARGET __attribute__((target(AVX512 ",avx512vnni,avx512bf16,amx-tile,amx-bf16")))
#define AMX
#define DOT_BYTES VNNI_DOT_BYTES
#define NARROW_BF16(earlier, later) (floats)_mm512_cvtne2ps_pbh(later, earlier)
#define KERNELS amx_kernels
#define KERNELS_NAME "amx"
#include "instantiate.h"
#endif
