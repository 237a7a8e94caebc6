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
    LoadSteps steps;
    Source sources[slots];
    int places[slots][2];
    bool in_patch[slots][2];
    hf::Gather<T, 2 * granule_size, 2> pairs[slots];
    SteppedRun<granule_size> stepped[slots];

    static HF_DEVICE int granule(int slot) { return own_item(slot) / PAIRS % GRANULES; }

    // Which of its two columns a thread writes in a turn. Eight neighbours cover every bank if half of them swap.
    int swaps = across.step == 1 ? hf::kept(threadIdx.x / 4 % 2) : 0;
    HF_DEVICE int column_in(int turn) const { return turn ^ swaps; }

    HF_DEVICE PairLoader(const T* group, const LoadSteps& steps, unsigned first_position, int last_position)
        : image(hf::readable<BUFFERED>(group)), steps(steps) {
        const unsigned first_row = first_position / across.positions;
        const unsigned first_pair = (first_position % across.positions * across.step + lead) / 2;
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const unsigned pair = first_pair + own_item(slot) % PAIRS, row_residue = own_item(slot) / (PAIRS * GRANULES);
            const int row_start = (first_row + pair / row_pairs) * across.positions, left = int(pair % row_pairs * 2) - lead;
            const bool is_needed = has_item(slot, items) && row_start + hf::max(left, 0) / across.step <= last_position;
            const Point at(hf::min(row_start, last_position) / across.positions, down.positions, 1);
            sources[slot] = Source::of(at, row_residue, left, granule(slot), is_needed);
            HF_UNROLL for (int turn = 0; turn < 2; ++turn) {
                const unsigned column = left + column_in(turn), position = row_start + column / across.step - first_position;
                places[slot][turn] = place_in_patch(granule(slot), column % across.step, row_residue, position);
                in_patch[slot][turn] = has_item(slot, items) && column < row_columns && position < SPAN;
            }
        }
    }

    HF_DEVICE void start(T*, Stage stage) {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const Source& source = sources[slot];
            const int channel = stage.channel + granule(slot) * granule_size;
            HF_UNROLL for (int e = 0; e < granule_size; ++e) {
                // Only the last granule can be short, and it has its first few channels.
                const int last = e <= (merged.reduced - 1) % granule_size ? 0 : e;
                const bool has_channel = merged.reduced % stage_channels == 0 || channel + last < merged.reduced;
                pairs[slot].start(e, image + (source.offset + stage.offset()), e * image_strides.channel, source.has(stage) && has_channel);
            }
            stepped[slot].start(steps, source.image, channel, source.has(stage));
        }
    }

    HF_DEVICE void finish(T* patch) const {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            pairs[slot].arrive();
            HF_UNROLL for (int turn = 0; turn < 2; ++turn) {
                hf::Vec<hf::u32, granule_size / 2> words;
                HF_UNROLL for (int i = 0; i < granule_size / 2; ++i)
                    words[i] = hf::pair_halves(pairs[slot].held[2 * i], pairs[slot].held[2 * i + 1], column_in(turn));
                const hf::Copy<T, granule_size, true> column{hf::bit_cast<hf::Quad>(words)};
                if (in_patch[slot][turn]) stepped[slot].finish(steps, column).finish(patch + places[slot][turn]);
            }
        }
    }
};
