// Which tiles a block takes, and which of its waves load and which multiply.
#include "platform/buffer.h"

// A GPU of several dies deals consecutive blocks to different dies, each with its own L2 cache. Consecutive tiles share
// their input, so this gives the blocks of each die one unbroken range of the `count` tiles.
template <unsigned Dies>
HF_DEVICE unsigned tile_of_block(unsigned block, unsigned count) {
    const unsigned die = block % Dies;
    return die * (count / Dies) + hf::min(die, count % Dies) + block / Dies;
}

// The tiles of one of so many persistent blocks.
template <class Visit>
HF_DEVICE void for_each_tile(unsigned tiles, unsigned blocks, Visit visit) {
    HF_NO_UNROLL for (unsigned number = blockIdx.x; number < tiles; number += blocks) visit(number);
}

// As a value that the compiler knows to be the same in all of a wave's lanes. A block's loading waves are its last.
HF_DEVICE int own_wave() { return hf::uniform(hf::shuffle(hf::wave(), 0)); }
