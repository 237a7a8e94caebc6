// Verification's own kernels. Types and shapes are arguments, so that one small compile serves every problem.
// Poison is a byte of all ones: a NaN in every floating-point type.
using hf::i64;
using hf::u32;
using hf::u64;

enum Kind { F16, BF16, F32, F64, SIGNED, UNSIGNED };

struct Axis { i64 stride, length, table_stride; };

// A tensor, and how its values are made. `axes` points at its axes, largest stride first, and is empty where every
// offset of the span is an element and there is no table.
struct View { i64 address, kind, size, span, axes, rank, table, seed; };

// How many elements were found, and the offset of the last from the start of the guard band.
struct Finding { u64 count, last; };

// `furthest` holds a difference's leading 16 bits above its offset, so that the largest number wins.
struct Report { Finding stray, changed, unwritten; u64 furthest, unused; };

HF_DEVICE i64 first_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }
HF_DEVICE i64 index_step() { return i64(gridDim.x) * THREADS; }
HF_DEVICE u64 poison(i64 size) { return ~0ull >> (64 - 8 * size); }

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

HF_DEVICE double decode(View view, u64 bits) {
    if (view.kind == F16) return hf::convert<float>(hf::f16{hf::u16(bits)});
    if (view.kind == BF16) return hf::convert<float>(hf::bf16{hf::u16(bits)});
    if (view.kind == F32) return hf::bit_cast<float>(u32(bits));
    if (view.kind == F64) return hf::bit_cast<double>(bits);
    const int spare = 64 - 8 * view.size;
    return view.kind == SIGNED ? double(i64(bits << spare) >> spare) : double(bits);
}

HF_DEVICE u64 encode(View view, double value) {
    if (view.kind == F16) return hf::convert<hf::f16>(float(value)).bits;
    if (view.kind == BF16) return hf::convert<hf::bf16>(float(value)).bits;
    if (view.kind == F32) return hf::bit_cast<u32>(float(value));
    if (view.kind == F64) return hf::bit_cast<u64>(value);
    const i64 whole = i64(value);
    return u64(whole - (double(whole) > value)) & poison(view.size);
}

// The place in the table of the element at an offset, or -1 for a gap or a guard band.
HF_DEVICE i64 locate(View view, i64 offset) {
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

// What an input holds at an offset: a function of the seed alone (SplitMix64), so no copy need be kept.
HF_DEVICE u64 made(View view, double low, double high, i64 offset, i64 place) {
    if (view.table) return encode(view, reinterpret_cast<const double*>(view.table)[place]);
    u64 mixed = u64(view.seed) + u64(offset) * 0x9e3779b97f4a7c15ull;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9ull;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebull;
    const double unit = hf::bit_cast<double>(0x3ff0000000000000ull | mixed >> 12) - 1.0;
    return encode(view, low + (high - low) * unit);
}

HF_DEVICE void note(Finding& finding, i64 position) { finding = {finding.count + 1, u64(position)}; }

HF_DEVICE void publish(Finding* all, Finding mine) {
    if (!mine.count) return;
    atomicAdd(&all->count, mine.count);
    atomicMax(&all->last, mine.last);
}

HF_KERNEL(fill, THREADS, View view, double low, double high) {
    HF_NO_UNROLL for (i64 offset = first_index(); offset < view.span; offset += index_step())
        if (const i64 place = locate(view, offset); place >= 0)
            write_bits(view.address, view.size, offset, made(view, low, high, offset, place));
}

// `baseline`, if not null, is an earlier result of an output: it is written if `keep`, and else compared.
struct Audit { i64 guard, is_input, baseline, keep, report; };

HF_KERNEL(audit, THREADS, View view, double low, double high, Audit job, double rounding) {
    Report mine{};
    HF_NO_UNROLL for (i64 position = first_index(); position < view.span + 2 * job.guard; position += index_step()) {
        const i64 offset = position - job.guard, place = locate(view, offset);
        const u64 bits = read_bits(view.address, view.size, offset);
        if (place < 0) {
            if (bits != poison(view.size)) note(mine.stray, position);
        } else if (job.is_input) {
            if (bits != made(view, low, high, offset, place)) note(mine.changed, position);
        } else {
            const double value = decode(view, bits);
            if (value != value || bits == poison(view.size)) note(mine.unwritten, position);
            if (!job.baseline) continue;
            if (job.keep) {
                write_bits(job.baseline, view.size, offset, bits);
                continue;
            }
            const double earlier = decode(view, read_bits(job.baseline, view.size, offset));
            const float excess = float(fabs(value - earlier) - rounding * fmin(fabs(value), fabs(earlier)));
            if (excess > 0) mine.furthest = hf::max(mine.furthest, u64(hf::bit_cast<u32>(excess) >> 15) << 48 | offset);
        }
    }
    Report* report = reinterpret_cast<Report*>(job.report);
    publish(&report->stray, mine.stray);
    publish(&report->changed, mine.changed);
    publish(&report->unwritten, mine.unwritten);
    if (mine.furthest > report->furthest) atomicMax(&report->furthest, mine.furthest);
}

// Element (i, j) of the result lies at offsets[i] + offsets[rows + j]. `as_made` gives what `fill` put there.
struct Gather { i64 offsets, rows, columns, as_made, result; };

HF_KERNEL(gather, THREADS, View view, double low, double high, Gather job) {
    const i64* offsets = reinterpret_cast<const i64*>(job.offsets);
    HF_NO_UNROLL for (u32 i = first_index(); i < job.rows * job.columns; i += index_step()) {
        const i64 offset = offsets[i / u32(job.columns)] + offsets[job.rows + i % u32(job.columns)];
        const u64 bits = job.as_made ? made(view, low, high, offset, view.table ? locate(view, offset) : 0)
                                     : read_bits(view.address, view.size, offset);
        reinterpret_cast<double*>(job.result)[i] = decode(view, bits);
    }
}

// Empties the caches by reading zeros. Writing would leave dirty lines, and charge the timed kernel for them.
struct Sweep { i64 address, quads; };

HF_KERNEL(sweep, THREADS, Sweep job) {
    u32* words = reinterpret_cast<u32*>(job.address);
    u32 seen = 0;
    for (i64 i = first_index(); i < job.quads; i += index_step()) {
        const hf::Vec<u32, 4> quad = hf::load<4>(words + 4 * i);
        seen |= quad[0] | quad[1] | quad[2] | quad[3];
    }
    if (seen) words[0] = 0;
}
