// Loads the patch of patch.hip from an image whose 16-bit columns are contiguous, two columns in each load.
//
// A thread takes an aligned pair of columns in each channel of one granule, and transposes them in registers into two
// granules. That halves the loads, and the registers in which they wait. Rows of the image have an even length, so a
// pair lies inside it or outside. A row of the patch may start or end in the middle of a pair.
struct PairLoader {
    static constexpr int lead = across.origin & 1, row_columns = across.positions * across.step;
    static constexpr int row_pairs = (lead + row_columns + 1) / 2;
    static constexpr int items = down.residues * GRANULES * PAIRS, slots = hf::ceil_div(items, loading_threads);

    hf::Readable<T, BUFFERED> image;
    INDEX offsets[slots];
    unsigned exists[slots];  // bit z: the pair is inside the image at tap z in depth
    int places[slots][2];
    bool in_patch[slots][2];
    hf::u32 held[slots][granule_size];

    static HF_DEVICE int granule(int slot) { return own_item(slot) / PAIRS % GRANULES; }

    // Which of its two columns a thread writes in a turn. Eight neighbours cover every bank if half of them swap.
    static HF_DEVICE int column_in(int turn) { return across.step == 1 ? turn ^ threadIdx.x / 4 % 2 : turn; }

    HF_DEVICE PairLoader(const T* group, unsigned first_position, int last_position) : image(hf::readable<BUFFERED>(group)) {
        const unsigned first_row = first_position / across.positions;
        const unsigned first_pair = (first_position % across.positions * across.step + lead) / 2;
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const bool has = (slot + 1) * loading_threads <= items || own_item(slot) < items;
            const unsigned pair = first_pair + own_item(slot) % PAIRS, row_residue = own_item(slot) / (PAIRS * GRANULES);
            const int row_start = (first_row + pair / row_pairs) * across.positions, left = int(pair % row_pairs * 2) - lead;
            const Point at(hf::min(row_start, last_position) / across.positions, down.positions, 1);
            const int d = at.depth() * deep.step + deep.origin;
            const int h = at.row * down.step + down.origin + int(row_residue) * down.residue_step;
            const int w = at.whole_column() * across.step + across.origin + left;
            offsets[slot] = at.image() * image_strides.outer + d * image_strides.depth + h * image_strides.height + w +
                            granule(slot) * granule_size * image_strides.channel;

            unsigned bits = 0;
            HF_UNROLL for (int z = 0; z < deep.residues; ++z)
                bits |= unsigned(unsigned(d + z * deep.residue_step) < deep.image_length) << z;
            const bool needed = has && row_start + hf::max(left, 0) / across.step <= last_position;
            exists[slot] = needed && unsigned(h) < down.image_length && unsigned(w) < across.image_length ? bits : 0;

            HF_UNROLL for (int turn = 0; turn < 2; ++turn) {
                const unsigned column = left + column_in(turn), position = row_start + column / across.step - first_position;
                const unsigned plane = granule(slot) * GRANULE_PITCH + column % across.step * COLUMN_RESIDUE_PITCH +
                                       row_residue * ROW_RESIDUE_PITCH;
                places[slot][turn] = granule_size * (plane + position);
                in_patch[slot][turn] = has && column < row_columns && position < SPAN;
            }
        }
    }

    HF_DEVICE void start(T*, unsigned stage) {
        const int z = stage / chunks, first_channel = stage % chunks * stage_channels;
        const INDEX shared = first_channel * image_strides.channel + z * deep.residue_step * image_strides.depth;
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const int channels = merged.reduced - first_channel - granule(slot) * granule_size;
            HF_UNROLL for (int e = 0; e < granule_size; ++e) {
                // Only the last granule can be short, and it has its first few channels.
                const int last = e <= (merged.reduced - 1) % granule_size ? 0 : e;
                const bool has_channel = merged.reduced % stage_channels == 0 || last < channels;
                held[slot][e] = hf::hold_if<4>((exists[slot] >> z & 1) && has_channel, image + (offsets[slot] + shared),
                                               e * image_strides.channel);
            }
        }
    }

    HF_DEVICE void finish(T* patch) const {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            HF_UNROLL for (int e = 0; e < granule_size; ++e) hf::await(held[slot][e]);
            HF_UNROLL for (int turn = 0; turn < 2; ++turn) {
                hf::Vec<hf::u32, granule_size / 2> words;
                HF_UNROLL for (int i = 0; i < granule_size / 2; ++i)
                    words[i] = hf::pair_halves(held[slot][2 * i], held[slot][2 * i + 1], column_in(turn));
                if (in_patch[slot][turn]) hf::store(reinterpret_cast<hf::u32*>(patch + places[slot][turn]), words);
            }
        }
    }
};
