// Waits for all of a thread's loads, ahead of a run of guarded stores.
//
// CDNA counts loads and stores together. Left to itself, the compiler waits for the loads inside each guard, and so
// makes each store wait for the one before. Elsewhere this does nothing.
namespace hf {

HF_DEVICE void await_loads() {
#if HF_AMD && defined(__GFX9__)
    __builtin_amdgcn_s_waitcnt(0x0f70);  // vmcnt(0), with the other counters at their largest
#endif
}

}  // namespace hf
