// Conversions in plain integer arithmetic, for the platforms that have no instruction for them.
namespace hf {

HF_DEVICE float widen(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }

HF_DEVICE bf16 to_bf16(float value) {
#ifdef HF_ROUND_TO_BF16
    return bit_cast<bf16>(HF_ROUND_TO_BF16(value));
#else
    const u32 bits = bit_cast<u32>(value);
    return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

HF_DEVICE f16 to_f16(float value);
HF_DEVICE float widen(f16 value);

template <class Half>
HF_DEVICE u32 narrow_pair(float low, float high) {
    if constexpr (same<Half, f16>) return to_f16(low).bits | u32(to_f16(high).bits) << 16;
    else return to_bf16(low).bits | u32(to_bf16(high).bits) << 16;
}

template <class Half>
HF_DEVICE Vec<float, 2> widen_pair(u32 pair) {
    return {{widen(Half{u16(pair)}), widen(Half{u16(pair >> 16)})}};
}

}  // namespace hf
