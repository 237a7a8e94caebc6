// An operand's tile in LDS: `MnSize` by `Depth` elements, MN-major or K-major (see platform/matrix.h).
//
// The contiguous axis is cut into panels whose rows have 16 to 128 bytes. Within a row the 16-byte pieces are
// permuted by the row's number, so that one piece from each of eight neighbouring rows covers every bank once.
// A tile must start on a multiple of 8 rows' bytes. No panel is wider than the largest power of two in `Unit`.
//
// A `Transposed` tile is K-major, but is filled from runs of 8 along MN, so neighbouring threads write rows that are 8
// apart. Its pieces are permuted by the number of the run as well. It must have rows of 64 or 128 bytes.
template <class Elem, int MnSize, int Depth, bool MnMajor, int Unit = MnMajor ? MnSize : Depth, bool Transposed = false>
struct LdsTile {
    static constexpr bool mn_major = MnMajor, transposed = Transposed;
    static constexpr int rows = MnMajor ? Depth : MnSize, columns = MnMajor ? MnSize : Depth;
    static constexpr int row_bytes = hf::min(128, (Unit & -Unit) * int(sizeof(Elem)));
    static constexpr int panel_bytes = rows * row_bytes;
    static constexpr int elements = MnSize * Depth, mn_size = MnSize, depth_size = Depth;

    // Where an element would lie without the permutation.
    static HF_DEVICE unsigned plain_bytes(unsigned mn, unsigned depth) {
        const unsigned column = (MnMajor ? mn : depth) * sizeof(Elem);
        return column / row_bytes * panel_bytes + (MnMajor ? hf::matrix::row_of_depth<Elem>(depth) : mn) * row_bytes + column % row_bytes;
    }

    // The element at (mn + more_mn, depth + more_depth), where in each sum the two terms share no bit. The swizzle is
    // linear under xor, so with the first terms fixed per thread and the others constant, an address costs a constant
    // offset and at most one xor.
    template <class Pointer>
    static HF_DEVICE Pointer at(Pointer tile, unsigned mn, unsigned depth, unsigned more_mn = 0, unsigned more_depth = 0) {
        const unsigned own = swizzle(plain_bytes(mn, depth)), more = swizzle(plain_bytes(more_mn, more_depth));
        constexpr unsigned permuted = Transposed ? 128 : row_bytes;
        return Pointer((const hf::u8*)tile + (own ^ more % permuted) + more / permuted * permuted);
    }

    // The element at (mn, depth) of the fragment that starts `fragment` fragments after `first_mn`, a multiple of 16, and
    // at `first_depth`. Fragments that are a whole `period` apart share the register that holds their address. So do
    // depths whose rows are 8 apart.
    static HF_DEVICE const Elem* in_fragment(const Elem* tile, int first_mn, int fragment, int first_depth, int mn, int depth) {
        constexpr int period = MnMajor ? row_bytes / sizeof(Elem) : Transposed ? 64 : 16;
        const int more = MnMajor && hf::matrix::row_of_depth<Elem>(4) == 8 ? depth & 4 : 0;
        return at(at(tile, first_mn + fragment * 16 % period + mn, depth ^ more, 0, first_depth + more), fragment * 16 / period * period, 0);
    }

    static HF_DEVICE unsigned swizzle(unsigned bytes) {
        const unsigned by_row = bytes >> 3 & (row_bytes - 16);
        if constexpr (!Transposed) return bytes ^ by_row;
        // This order of the run's three bits also keeps the reads of fragments free of conflicts, with 32 or 64 banks.
        static_assert(!Transposed || (!MnMajor && row_bytes >= 64 && row_bytes == Depth * sizeof(Elem)), "one wide panel");
        const unsigned run = bytes / (8 * row_bytes);
        return bytes ^ by_row ^ (row_bytes == 128 ? run % 4 << 5 : run % 2 << 6 | (run & 2) << 4) ^ (run & 4) << 2;
    }
};

// The same tile with no permutation, for AMD's vector units. A lane reads many rows at each of many depths there, and
// would need a register for each permuted address. Here they are all one address plus a constant. 16 bytes of padding
// keep neighbouring rows of a K-major tile in different banks, and an MN-major one is read along MN.
template <class Elem, int MnSize, int Depth, bool MnMajor>
struct PaddedTile {
    static constexpr bool mn_major = MnMajor, transposed = false;
    static constexpr int mn_size = MnSize, depth_size = Depth, pitch = MnMajor ? MnSize : Depth + 16 / sizeof(Elem);
    static constexpr int elements = (MnMajor ? Depth : MnSize) * pitch;

    template <class Pointer>
    static HF_DEVICE Pointer at(Pointer tile, int mn, int deep, int more_mn = 0, int more_depth = 0) {
        return tile + (MnMajor ? deep * pitch + mn : mn * pitch + deep) + (MnMajor ? more_depth * pitch + more_mn : more_mn * pitch + more_depth);
    }

    static HF_DEVICE const Elem* in_fragment(const Elem* tile, int first_mn, int fragment, int first_depth, int mn, int deep) {
        return at(tile, first_mn + mn, deep, fragment * 16, first_depth);
    }
};
