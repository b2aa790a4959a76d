// Every GPU kernel, as the one unit that NVRTC, clang and the test driver each compile.
// The source keeps to what C11 and C++ have in common.

#include "vendor.h"
#include "args.h"
#include "lanes.h"
#include "formats.h"
#include "matvec.h"
#include "tiles.h"
#include "ffn.h"
#include "columns.h"
#include "vectors.h"
#include "cache.h"
#include "attention.h"

// An empty kernel named after the checksum of this folder. The test driver looks for it in the
// binaries that the library embeds, and so notices when they are older than the source.
KERNEL(SOURCE_MARK, QuantizeArgs, THREADS) { (void)a; }
