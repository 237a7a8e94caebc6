// Which tile a block takes.
//
// A GPU of several dies deals consecutive blocks to different dies, each with its own L2 cache. Consecutive tiles share
// their input, so this gives the blocks of each die one unbroken range of the `count` tiles.
template <unsigned Dies>
HF_DEVICE unsigned tile_of_block(unsigned block, unsigned count) {
    const unsigned die = block % Dies;
    return die * (count / Dies) + hf::min(die, count % Dies) + block / Dies;
}
