// A tile of targets for each thread, straight from global memory. Neighbouring tiles share their halos through the cache.
#include "tile.h"

HF_KERNEL(pool_tiled, THREADS, POOL_TENSORS) {
    Flat image = Flat(blockIdx.x) * THREADS + threadIdx.x;
    const Tile tile = peel_tile(image);
    if (image >= OUTER) return;
    const Flat source_at = image * source_image, target_at = image * target_image;
    tile.pool(source + source_at, target + target_at, indices + (BACKWARD ? source_at : target_at));
}
