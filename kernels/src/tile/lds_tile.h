// An operand's tile in LDS: `Lines` lines of `Depth` elements, line-major or depth-major (see platform/matrix.h).
//
// The contiguous axis is cut into panels whose rows have 32, 64 or 128 bytes. Within a row the 16-byte pieces are
// permuted by the row's number, so that one piece from each of eight neighbouring rows covers every bank once.
// A tile must start on a multiple of 8 rows' bytes. No panel is wider than the largest power of two in `Unit`.
template <class Elem, int Lines, int Depth, bool LineMajor, int Unit = LineMajor ? Lines : Depth>
struct LdsTile {
    static constexpr bool line_major = LineMajor;
    static constexpr int rows = LineMajor ? Depth : Lines, columns = LineMajor ? Lines : Depth;
    static constexpr int row_bytes = hf::min(128, (Unit & -Unit) * int(sizeof(Elem)));
    static constexpr int panel_bytes = rows * row_bytes;
    static constexpr int elements = Lines * Depth;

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
        return ((own ^ more % row_bytes) + more / row_bytes * row_bytes) / unsigned(sizeof(Elem));
    }

    static HF_DEVICE unsigned swizzle(unsigned bytes) { return bytes ^ (bytes >> 3 & (row_bytes - 16)); }
};
