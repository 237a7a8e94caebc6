// The element-wise load steps, through which an element of x becomes a factor of the product. Padding stays zero.
//
// The kernel has PROLOGUE_PARAMETERS after its first parameter or later, and gets them as GIVEN_PROLOGUE. A run of x
// becomes `prologue.finish(hf::convert<float>(run), prologue.terms<N>(channel), prologue.gates_at<N>(place))`.
#include "element_wise.h"

#ifndef LOAD_STEPS
#define LOAD_STEPS NO_STEPS
#define LOAD_FLAGS NO_STEP_FLAGS
#endif

using Prologue = fused::ElementWise<LOAD_STEPS>;
#define PROLOGUE_PARAMETERS STEP_EXPANDED(STEP_PARAMETERS, Prologue, x_, LOAD_FLAGS)
#define GIVEN_PROLOGUE STEP_EXPANDED(STEP_FIELDS, Prologue, x_, LOAD_FLAGS)
