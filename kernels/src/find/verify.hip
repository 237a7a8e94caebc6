// Verification's own kernels. Types and shapes are arguments, so that one small compile serves every problem.
// Every kernel takes a View and a job. device_kernels.py packs both, in the order of their fields here.
using hf::i64;
using hf::u32;
using hf::u64;

enum Kind { F16, BF16, F32, F64, SIGNED, UNSIGNED };

struct Axis { i64 stride, length, table_stride; };
struct Placed { i64 offset; double value; };

// A tensor, and how its values are made.
struct View {
    i64 address, kind, size, span;
    i64 axes, rank;  // largest stride first; none where every offset of the span is an element and there is no table
    i64 filler;      // the byte in its gaps and guard bands, and in an output that has not been written
    i64 table, seed;
    i64 placed, placed_count;  // in order of offset
    double low, high, nan_share, infinity_share;
    i64 either_sign, doublings, whole;
};

// How many elements were found, and the offset of the last from the start of the guard band.
struct Finding { u64 count, last; };

// Threads share the slots out, which keeps their atomics apart. A word of `furthest` holds a difference's leading 16
// bits above its offset, so that the largest number wins.
struct Report {
    Finding stray, changed, unwritten;
    u64 digest[SLOTS], furthest[SLOTS];
};

constexpr u64 golden = 0x9e3779b97f4a7c15ull;

HF_DEVICE i64 first_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }
HF_DEVICE i64 index_step() { return i64(gridDim.x) * THREADS; }
HF_DEVICE u64 cut(u64 bits, i64 size) { return bits & ~0ull >> (64 - 8 * size); }

// SplitMix64.
HF_DEVICE u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    return (bits ^ bits >> 27) * 0x94d049bb133111ebull;
}

HF_DEVICE double unit(u64 bits) { return hf::bit_cast<double>(0x3ff0000000000000ull | bits >> 12) - 1.0; }

HF_DEVICE u64 read_bits(i64 address, i64 size, i64 offset) {
    if (size == 2) return reinterpret_cast<const hf::u16*>(address)[offset];
    if (size == 4) return reinterpret_cast<const u32*>(address)[offset];
    if (size == 8) return reinterpret_cast<const u64*>(address)[offset];
    return reinterpret_cast<const hf::u8*>(address)[offset];
}

HF_DEVICE void write_bits(i64 address, i64 size, i64 offset, u64 bits) {
    if (size == 2) reinterpret_cast<hf::u16*>(address)[offset] = hf::u16(bits);
    else if (size == 4) reinterpret_cast<u32*>(address)[offset] = u32(bits);
    else if (size == 8) reinterpret_cast<u64*>(address)[offset] = bits;
    else reinterpret_cast<hf::u8*>(address)[offset] = hf::u8(bits);
}

HF_DEVICE double decode(const View& view, u64 bits) {
    if (view.kind == F16) return hf::convert<float>(hf::f16{hf::u16(bits)});
    if (view.kind == BF16) return hf::convert<float>(hf::bf16{hf::u16(bits)});
    if (view.kind == F32) return hf::bit_cast<float>(u32(bits));
    if (view.kind == F64) return hf::bit_cast<double>(bits);
    const int spare = 64 - 8 * view.size;
    return view.kind == SIGNED ? double(i64(bits << spare) >> spare) : double(bits);
}

HF_DEVICE u64 encode(const View& view, double value) {
    if (view.kind == F16) return hf::convert<hf::f16>(float(value)).bits;
    if (view.kind == BF16) return hf::convert<hf::bf16>(float(value)).bits;
    if (view.kind == F32) return hf::bit_cast<u32>(float(value));
    if (view.kind == F64) return hf::bit_cast<u64>(value);
    const i64 whole = i64(value);
    return cut(u64(whole - (double(whole) > value)), view.size);
}

// The place in the table of the element at an offset, or -1 for a gap or a guard band.
HF_DEVICE i64 locate(const View& view, i64 offset) {
    if (offset < 0 || offset >= view.span) return -1;
    i64 place = 0;
    HF_NO_UNROLL for (int i = 0; i < view.rank; ++i) {
        const Axis axis = reinterpret_cast<const Axis*>(view.axes)[i];
        const i64 index = u64(offset) / u64(axis.stride);
        if (index >= axis.length) return -1;
        offset -= index * axis.stride;
        place += index * axis.table_stride;
    }
    return view.rank && offset ? -1 : place;
}

// The fields of the reference's `Uniform` say what this does.
HF_DEVICE double random_value(const View& view, i64 offset) {
    const u64 first = mix(u64(view.seed) + u64(offset) * golden);
    double value = view.low == view.high ? view.low : view.low + (view.high - view.low) * unit(first);
    if (view.whole) value = double(i64(value));
    const double rare_share = view.nan_share + view.infinity_share;
    if (!view.either_sign && !view.doublings && rare_share == 0) return value;
    const u64 second = mix(first + golden);
    const double draw = unit(second);
    const i64 doublings = hf::min(1022 - (hf::bit_cast<i64>(draw) >> 52), view.doublings);
    value *= hf::bit_cast<double>((1023 + doublings) << 52);
    const bool rare = 1 - draw <= rare_share;
    if (rare) value = 1 - draw <= view.nan_share ? hf::bit_cast<double>(0x7ff8ull << 48) : double(hf::infinity());
    return (rare || view.either_sign) && second >> 11 & 1 ? -value : value;
}

// What an input holds at an offset. It follows from the view alone, so no copy need be kept.
HF_DEVICE u64 made(const View& view, i64 offset, i64 place) {
    const Placed* placed = reinterpret_cast<const Placed*>(view.placed);
    int at = 0;
    HF_NO_UNROLL for (int left = view.placed_count; left > 1; left -= left / 2)
        if (placed[at + left / 2].offset <= offset) at += left / 2;
    double value;
    if (view.placed_count && placed[at].offset == offset) value = placed[at].value;
    else if (view.table) value = reinterpret_cast<const double*>(view.table)[place];
    else value = random_value(view, offset);
    return encode(view, value);
}

HF_DEVICE void note(Finding& finding, i64 position) { finding = {finding.count + 1, u64(position)}; }

HF_DEVICE void publish(Finding* all, Finding mine) {
    if (!mine.count) return;
    atomicAdd(&all->count, mine.count);
    atomicMax(&all->last, mine.last);
}

struct Fill { i64 unused; };

HF_KERNEL(fill, THREADS, View view, Fill) {
    HF_NO_UNROLL for (i64 offset = first_index(); offset < view.span; offset += index_step())
        if (const i64 place = locate(view, offset); place >= 0)
            write_bits(view.address, view.size, offset, made(view, offset, place));
}

// `agreed`, if not null, is a copy of an earlier result of an output: it is written if `keep`, and else compared.
struct Audit { i64 guard, is_input, agreed, keep, report; double rounding; };

HF_KERNEL(audit, THREADS, View view, Audit job) {
    const u64 filler = cut(0x0101010101010101ull * view.filler, view.size);
    Finding stray{}, changed{}, unwritten{};
    u64 digest = 0, furthest = 0;
    HF_NO_UNROLL for (i64 position = first_index(); position < view.span + 2 * job.guard; position += index_step()) {
        const i64 offset = position - job.guard, place = locate(view, offset);
        const u64 bits = read_bits(view.address, view.size, offset);
        if (place < 0) {
            if (bits != filler) note(stray, position);
        } else if (job.is_input) {
            if (bits != made(view, offset, place)) note(changed, position);
        } else {
            const double value = decode(view, bits);
            if (value != value || bits == filler) note(unwritten, position);
            digest += mix(bits + u64(offset) * golden);
            if (!job.agreed) continue;
            if (job.keep) {
                write_bits(job.agreed, view.size, offset, bits);
                continue;
            }
            const double earlier = decode(view, read_bits(job.agreed, view.size, offset));
            const float excess = float(fabs(value - earlier) - job.rounding * fmin(fabs(value), fabs(earlier)));
            if (excess > 0) furthest = hf::max(furthest, u64(hf::bit_cast<u32>(excess) >> 15) << 48 | offset);
        }
    }
    Report* report = reinterpret_cast<Report*>(job.report);
    const int slot = threadIdx.x % SLOTS;
    publish(&report->stray, stray);
    publish(&report->changed, changed);
    publish(&report->unwritten, unwritten);
    if (digest) atomicAdd(&report->digest[slot], digest);
    if (furthest && furthest > report->furthest[slot]) atomicMax(&report->furthest[slot], furthest);
}

// Element (i, j) of the result lies at offsets[i] + offsets[rows + j]. `as_made` gives what `fill` puts there.
struct Gather { i64 offsets, rows, columns, as_made, result; };

HF_KERNEL(gather, THREADS, View view, Gather job) {
    const i64* offsets = reinterpret_cast<const i64*>(job.offsets);
    HF_NO_UNROLL for (u32 i = first_index(); i < job.rows * job.columns; i += index_step()) {
        const i64 offset = offsets[i / u32(job.columns)] + offsets[job.rows + i % u32(job.columns)];
        const u64 bits = job.as_made ? made(view, offset, view.table ? locate(view, offset) : 0)
                                     : read_bits(view.address, view.size, offset);
        reinterpret_cast<double*>(job.result)[i] = decode(view, bits);
    }
}

// Empties the caches by reading zeros. Writing would leave dirty lines, and charge the timed kernel for them.
struct Sweep { i64 quads; };

HF_KERNEL(sweep, THREADS, View view, Sweep job) {
    u32* words = reinterpret_cast<u32*>(view.address);
    u32 seen = 0;
    for (i64 i = first_index(); i < job.quads; i += index_step()) {
        const hf::Vec<u32, 4> quad = hf::load<4>(words + 4 * i);
        seen |= quad[0] | quad[1] | quad[2] | quad[3];
    }
    if (seen) words[0] = 0;
}
