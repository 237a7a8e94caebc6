// An operand's tile in LDS: `Lines` lines of `Depth` elements, line-major or depth-major (see platform/matrix.h).
//
// The contiguous axis is cut into panels whose rows have 16 to 128 bytes. Within a row the 16-byte pieces are
// permuted by the row's number, so that one piece from each of eight neighbouring rows covers every bank once.
// A tile must start on a multiple of 8 rows' bytes. No panel is wider than the largest power of two in `Unit`.
//
// A `Turned` tile is depth-major, but is filled from runs of 8 lines, so neighbouring threads write lines that are 8
// apart. Its pieces are permuted by the number of the run as well. It must have rows of 64 or 128 bytes.
template <class Elem, int Lines, int Depth, bool LineMajor, int Unit = LineMajor ? Lines : Depth, bool Turned = false>
struct LdsTile {
    static constexpr bool line_major = LineMajor, turned = Turned;
    static constexpr int rows = LineMajor ? Depth : Lines, columns = LineMajor ? Lines : Depth;
    static constexpr int row_bytes = hf::min(128, (Unit & -Unit) * int(sizeof(Elem)));
    static constexpr int panel_bytes = rows * row_bytes;
    static constexpr int elements = Lines * Depth, lines = Lines;

    // Where an element would lie without the permutation.
    static HF_DEVICE unsigned plain_bytes(unsigned line, unsigned depth) {
        const unsigned column = (LineMajor ? line : depth) * sizeof(Elem);
        return column / row_bytes * panel_bytes + (LineMajor ? depth : line) * row_bytes + column % row_bytes;
    }

    // The index of the element at (line + more_lines, depth + more_depth), where in each sum the two terms share no
    // bit. The swizzle is linear under xor, so with the first terms fixed per thread and the others constant, an
    // address costs a constant offset and at most one xor.
    static HF_DEVICE unsigned index(unsigned line, unsigned depth, unsigned more_lines = 0, unsigned more_depth = 0) {
        const unsigned own = swizzle(plain_bytes(line, depth)), more = swizzle(plain_bytes(more_lines, more_depth));
        constexpr unsigned permuted = Turned ? 128 : row_bytes;
        return ((own ^ more % permuted) + more / permuted * permuted) / unsigned(sizeof(Elem));
    }

    // The element at (line, depth) of the fragment that starts `fragment` fragments after `first_line`,
    // a multiple of 16, and at `first_depth`.
    static HF_DEVICE const Elem* in_fragment(const Elem* tile, int first_line, int fragment, int first_depth, int line, int depth) {
        if constexpr (Turned) return tile + index(first_line + fragment * 16 + line, depth, 0, first_depth);
        else return tile + index(0, 0, first_line, 0) + index(line, depth, fragment * 16, first_depth);
    }

    static HF_DEVICE unsigned swizzle(unsigned bytes) {
        const unsigned by_row = bytes >> 3 & (row_bytes - 16);
        if constexpr (!Turned) return bytes ^ by_row;
        // This order of the run's three bits also keeps the reads of fragments free of conflicts, with 32 or 64 banks.
        static_assert(!Turned || (!LineMajor && row_bytes >= 64 && row_bytes == Depth * sizeof(Elem)), "one wide panel");
        const unsigned run = bytes / (8 * row_bytes);
        return bytes ^ by_row ^ (row_bytes == 128 ? run % 4 << 5 : run % 2 << 6 | (run & 2) << 4) ^ (run & 4) << 2;
    }
};

// The same tile with no permutation, for AMD's vector units. A lane reads many lines at each of many depths there, and
// would need a register for each permuted address. Here they are all one address plus a constant. 16 bytes of padding
// keep neighbouring lines of a depth-major tile in different banks, and a line-major one is read along its rows.
template <class Elem, int Lines, int Depth, bool LineMajor>
struct PaddedTile {
    static constexpr bool line_major = LineMajor, turned = false;
    static constexpr int lines = Lines, pitch = LineMajor ? Lines : Depth + 16 / sizeof(Elem);
    static constexpr int elements = (LineMajor ? Depth : Lines) * pitch;

    static HF_DEVICE int index(int line, int deep, int more_lines = 0, int more_depth = 0) {
        return LineMajor ? deep * pitch + line + (more_depth * pitch + more_lines) : line * pitch + deep + (more_lines * pitch + more_depth);
    }

    static HF_DEVICE const Elem* in_fragment(const Elem* tile, int first_line, int fragment, int first_depth, int line, int deep) {
        return tile + index(first_line + line, 0) + index(fragment * 16, first_depth + deep);
    }
};
